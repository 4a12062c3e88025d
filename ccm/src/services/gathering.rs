//! Sends a crowd of new Services to the agents in groups. An update costs an agent a write to disk whatever its
//! size, so a steady stream of small ones would keep it busy for as long as the crowd lasts.

use std::time::Duration;

use tokio::time::Instant;

/// A crowd ends when nobody has come for this long.
const LULL: Duration = Duration::from_millis(50);
/// While a crowd lasts, a group leaves this long after its first member came.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// So many in a row are no crowd, and do not wait.
const FEW: u32 = 5;

#[derive(Default)]
pub(super) struct Gathering {
    last_arrival: Option<Instant>,
    in_a_row: u32,
    forming: Option<Group>,
}

#[derive(Clone, Copy)]
pub(super) struct Group {
    deadline: Instant,
}

impl Gathering {
    /// The group that a Service which is ready `now` should wait for, if any.
    pub fn arrive(&mut self, now: Instant) -> Option<Group> {
        if self.last_arrival.is_none_or(|last| now >= last + LULL) {
            *self = Self::default();
        }
        (self.last_arrival, self.in_a_row) = (Some(now), self.in_a_row.saturating_add(1));
        if self.in_a_row > FEW && self.forming.is_none_or(|group| now >= group.deadline) {
            self.forming = Some(Group { deadline: now + LONGEST_WAIT });
        }
        self.forming
    }

    /// When the group leaves, unless more arrive before then.
    pub fn departure(&self, group: Group) -> Instant {
        self.last_arrival.map_or(group.deadline, |last| group.deadline.min(last + LULL))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In milliseconds.
    fn departures(arrivals: &[u64]) -> Vec<u64> {
        let (mut gathering, start) = (Gathering::default(), Instant::now());
        let (mut waiting, mut departures) = (Vec::new(), vec![u64::MAX; arrivals.len()]);
        for time in 0..5000 {
            let now = start + Duration::from_millis(time);
            if let Ok(number) = arrivals.binary_search(&time) {
                waiting.push((number, gathering.arrive(now)));
            }
            let leaves = |(_, group): &mut (usize, Option<Group>)| {
                group.is_none_or(|group| gathering.departure(group) <= now)
            };
            waiting.extract_if(.., leaves).for_each(|(number, _)| departures[number] = time);
        }
        departures
    }

    #[test]
    fn a_few_services_never_wait() {
        let arrivals = [0, 1, 2, 3, 4, 54, 55, 56, 57, 58];
        assert_eq!(departures(&arrivals), arrivals);
    }

    #[test]
    fn a_crowd_leaves_together_at_a_lull_and_whoever_comes_after_it_leaves_at_once() {
        assert_eq!(departures(&[0, 1, 2, 3, 4, 5, 40, 80, 200]), [0, 1, 2, 3, 4, 130, 130, 130, 200]);
    }

    #[test]
    fn a_crowd_that_goes_on_leaves_once_a_second() {
        let mut times = departures(&Vec::from_iter((0..250).map(|number| number * 10)));
        times.dedup();
        assert_eq!(times, [0, 10, 20, 30, 40, 1050, 2050, 2540]);
    }
}
