//! Keeps a token's secret out of the mistakes, under whichever key it was put. Proxmox's are UUIDs.

use pontoon_proto::input::Mistakes;

pub(super) fn hide(mut mistakes: Mistakes) -> Mistakes {
    for mistake in &mut mistakes.0 {
        hide_uuids(&mut mistake.key);
        hide_uuids(&mut mistake.message);
    }
    mistakes
}

/// One is known by its start, since a long quotation is cut short.
fn hide_uuids(text: &mut String) {
    const START: &[u8] = b"00000000-0000-";
    let fits =
        |(byte, model): (&u8, &u8)| if *model == b'-' { *byte == b'-' } else { byte.is_ascii_hexdigit() };
    let starts_one = |bytes: &[u8]| bytes.iter().zip(START).all(fits);
    while let Some(start) = text.as_bytes().windows(START.len()).position(starts_one) {
        let length =
            text[start..].bytes().take_while(|byte| byte.is_ascii_hexdigit() || *byte == b'-').count();
        text.replace_range(start..start + length, "<hidden UUID>");
    }
}
