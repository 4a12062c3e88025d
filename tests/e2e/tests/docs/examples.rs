//! The manual's command lines use only commands, flags and Helm values that exist.

use pontoon_e2e::read;
use serde_json::Value;

use crate::help::{HELP, PROGRAMS};
use crate::manual::{PAGES, assert_none};

/// The words of each simple command in a piece of shell.
fn commands(code: &str) -> Vec<Vec<String>> {
    let joined = code.replace("\\\n", " ");
    let uncommented = joined.lines().map(|line| line.split(" #").next().unwrap());
    let simple = uncommented.flat_map(|line| line.split(['|', ';', '&', '(', ')']));
    simple.map(|command| command.split_whitespace().map(str::to_owned).collect()).collect()
}

fn check_examples(programs: &[&str], fault: impl Fn(&[String]) -> Option<String>) {
    let (mut faults, mut unseen) = (Vec::new(), programs.to_vec());
    for page in PAGES.iter().filter(|page| !page.is_generated()) {
        for words in page.code.iter().flat_map(|code| commands(code)) {
            unseen.retain(|program| call(&words, program).is_none());
            faults.extend(fault(&words).map(|fault| page.fault(format!("{fault} in `{}`", words.join(" ")))));
        }
    }
    assert!(unseen.is_empty(), "no example runs {unseen:?}");
    assert_none(faults);
}

/// The words from that of `program` on, if the command runs it.
fn call<'a>(words: &'a [String], program: &str) -> Option<&'a [String]> {
    let start = words.iter().position(|word| word.rsplit('/').next() == Some(program))?;
    let before = start.checked_sub(1).map(|index| words[index].as_str());
    // A prompt, `ssh root@host`, or something else that is followed by a command.
    let introduces = |word: &str| {
        word.ends_with(['$', '#']) || word.contains('@') || ["--", "sudo", "scripts/lab"].contains(&word)
    };
    before.is_none_or(introduces).then(|| &words[start..])
}

fn unknown_flag(words: &[String], help: &str) -> Option<String> {
    let is_apart = |letter: char| !letter.is_ascii_alphanumeric() && letter != '-';
    let is_known =
        |flag: &str| ["--", "--help"].contains(&flag) || help.split(is_apart).any(|word| word == flag);
    let mut given =
        words.iter().filter(|word| word.starts_with("--")).filter_map(|word| word.split(is_apart).next());
    given.find(|flag| !is_known(flag)).map(|flag| format!("no flag {flag}"))
}

fn program_fault(words: &[String]) -> Option<String> {
    let (program, words) = PROGRAMS.iter().find_map(|&program| Some((program, call(words, program)?)))?;
    let mut command = vec![program.to_owned()];
    let mut follows_flag = false;
    for word in &words[1..] {
        let deeper = [&command[..], std::slice::from_ref(word)].concat();
        let has_subcommands = HELP[&command].contains("\nCommands:");
        if HELP.contains_key(&deeper) {
            command = deeper;
        } else if has_subcommands && !follows_flag && word != "help" && word.chars().all(char::is_lowercase) {
            return Some(format!("no command {word}"));
        }
        follows_flag = word.starts_with('-');
    }
    unknown_flag(words, &HELP[&command])
}

#[test]
fn the_programs_have_every_command_and_flag() {
    check_examples(&PROGRAMS, program_fault);
}

#[test]
fn a_misspelt_command_or_flag_is_found() {
    let faults = |code| commands(code).iter().filter_map(|words| program_fault(words)).collect::<Vec<_>>();
    assert_eq!(faults("pct exec 100 -- lbctl cert isue a"), ["no command isue"]);
    assert_eq!(faults("lbctl drain a --undo && lbctl list \\\n --undo"), ["no flag --undo"]);
}

#[test]
fn a_chart_has_every_value_that_is_set() {
    let charts = ["chart", "capi/chart"].map(|chart| read(format!("{chart}/values.yaml")));
    let charts = charts.map(|text| serde_saphyr::from_str::<Value>(&text).unwrap());
    let has = |values: &Value, key: &str| {
        // An empty map takes any key.
        let is_open = |value: &Value| value.as_object().is_some_and(serde_json::Map::is_empty);
        let step = |value: Value, name| if is_open(&value) { Some(value) } else { value.get(name).cloned() };
        key.split('.').try_fold(values.clone(), step).is_some()
    };
    check_examples(&["helm"], |words| {
        let settings = call(words, "helm")?.windows(2).filter(|pair| pair[0].starts_with("--set"));
        let mut keys =
            settings.filter_map(|pair| pair[1].trim_start_matches(['\'', '"']).split(['=', '[']).next());
        keys.find(|key| !charts.iter().any(|values| has(values, key))).map(|key| format!("no value {key}"))
    });
}
