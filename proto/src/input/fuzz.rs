use pontoon_fuzz::{Fuzz, YAML_WORDS, assert_one_line};

use super::*;

#[test]
fn duration() {
    let words = "18446744073709551615s 307445734561825860m 1000ms 1000000000ns .5 ns us µs ms s M h d w y";
    Fuzz::seeds(["90", "1h 30m 5s", "1.5S500ms"]).cases(["18446744073709551615s 1000ms"]).words(words).text(
        |text| {
            let read = parse_duration(text).map_err(assert_one_line).ok();
            // Short text cannot reach the sum at which humantime panics.
            if text.len() < 20 && text.trim().parse::<u64>().is_err() {
                assert_eq!(read, humantime::parse_duration(&text.trim().to_lowercase()).ok());
            }
            let Some(time) = read else { return false };
            assert_eq!(parse_duration(&humantime::format_duration(time).to_string()), Ok(time));
            true
        },
    );
}

/// Any file, in any encoding, read by a reader that follows the keys `a` and `b` as deep as they go.
#[test]
fn yaml() {
    let text = "a: &a {b: [1, 'x, y', \"z\"]}\nb:\n  <<: *a\n  a: |\n    text\n---\n- a: ~\n";
    let utf16 = "\u{feff}a: [é]\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    Fuzz::seeds([text.as_bytes().to_vec(), utf16]).words(YAML_WORDS).words("a: b: -").bytes(|bytes| {
        let Ok(text) = read_text_from(bytes).map_err(assert_one_line) else { return false };
        let outcome = Document::parse(&text, Path::new("f.yaml")).and_then(|document| {
            document.roots().iter().for_each(walk);
            document.finish(Some(()))
        });
        for mistake in outcome.as_ref().err().iter().flat_map(|mistakes| &mistakes.0) {
            assert_one_line(mistake);
            assert!(mistake.line.is_some_and(|line| (1..=text.lines().count() + 1).contains(&line)));
        }
        outcome.is_ok()
    });
}

fn walk(value: &Value) {
    if value.is_map() {
        let map = value.map();
        ["a", "b"].into_iter().for_each(|key| walk(&map.get(key)));
    } else if value.is_list() {
        value.list().iter().for_each(walk);
    } else {
        assert_eq!(value.text().is_some(), value.is_present());
        let is_trimmed = |text: String| !text.is_empty() && text.trim() == text;
        assert!(value.list().iter().all(|item| item.text().is_some_and(is_trimmed)));
    }
}
