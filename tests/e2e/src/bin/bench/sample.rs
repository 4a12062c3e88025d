//! Many short samples of each side, interleaved, so that whatever else slows the machine slows all sides alike.

use std::fmt::Debug;

use anyhow::{Context, Result};

/// Takes one sample of each side in each round, and gives them by side. The order changes with each round.
pub async fn interleave<S: Copy + Debug, T: Debug, const N: usize>(
    label: &str,
    rounds: usize,
    sides: [S; N],
    mut take: impl AsyncFnMut(S) -> Result<T>,
) -> Result<[Vec<T>; N]> {
    let mut samples = sides.map(|_| Vec::new());
    for round in 0..rounds {
        let mut progress = format!("{label}, round {} of {rounds}", round + 1);
        // Backwards in every other round, or each side would always inherit the aftermath of the same other.
        let place = |turn| if round % 2 == 0 { turn } else { N - 1 - turn };
        for index in (0..N).map(|turn| (round / 2 + place(turn)) % N) {
            let side = sides[index];
            let sample = take(side).await.with_context(|| format!("{progress}; {side:?}"))?;
            progress += &format!("; {side:?} {sample:.4?}");
            samples[index].push(sample);
        }
        eprintln!("{progress}");
    }
    Ok(samples)
}

/// Interpolates between neighbours. It is NaN, which meets no target, if there are no values.
pub fn quantile(values: &[f64], fraction: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let Some(last) = sorted.len().checked_sub(1) else { return f64::NAN };
    let place = fraction * last as f64;
    let (below, above) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
    if below == above { below } else { below + (above - below) * place.fract() }
}

pub fn median(values: &[f64]) -> f64 {
    quantile(values, 0.5)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_interpolate() {
        assert_eq!(
            [0.0, 0.25, 0.5, 1.0].map(|at| quantile(&[4.0, 1.0, 2.0, 8.0], at)),
            [1.0, 1.75, 3.0, 8.0]
        );
        assert!(median(&[]).is_nan());
    }

    #[tokio::test]
    async fn the_sides_change_places() {
        let mut order = String::new();
        let take = async |side| {
            order.push(side);
            Ok(order.len())
        };
        let samples = interleave("test", 4, ['a', 'b', 'c'], take).await.unwrap();
        assert_eq!(order, "abccbabcaacb");
        assert_eq!(samples, [[1, 6, 9, 10], [2, 5, 7, 12], [3, 4, 8, 11]]);
    }
}
