//! Changes to whole words and lines. Changes to single bytes, which libFuzzer makes, seldom leave valid text.

use std::ops::Range;

use fastrand::Rng;

pub fn text(input: &[u8], words: &[&str], random: &mut Rng) -> Option<Vec<u8>> {
    let mut pick = |ends: &[u8]| span(input, random.usize(..=input.len()), ends);
    let (word, other_word) = (pick(b" \n,[]{}"), pick(b" \n,[]{}"));
    let part = pick(b" \n,[]{}:/-=.\"'");
    let [line, other_line] = [pick(b"\n"), pick(b"\n")].map(|line| line.start..input.len().min(line.end + 1));
    let known = random.choice(words)?.as_bytes();
    let (old, new) = match random.u8(..8) {
        0 | 1 => (word, known),
        2 => (part, known),
        3 => (part.end..part.end, known),
        4 => (word, &input[other_word]),
        5 => (word, &[][..]),
        6 => (line, &[][..]),
        _ => (line.start..line.start, &input[other_line]),
    };
    Some([&input[..old.start], new, &input[old.end..]].concat())
}

/// The run of bytes around `place` that holds none of `ends`.
fn span(input: &[u8], place: usize, ends: &[u8]) -> Range<usize> {
    let is_inside = |byte: &&u8| !ends.contains(byte);
    let before = input[..place].iter().rev().take_while(is_inside).count();
    place - before..place + input[place..].iter().take_while(is_inside).count()
}
