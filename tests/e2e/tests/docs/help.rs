//! What the programs say of their own command lines.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::LazyLock;

pub const PROGRAMS: [&str; 5] = ["lbagent", "lbctl", "pontoon-ccm", "pontoon-capi", "setup-proxmox"];

/// The output of `--help`, by a command's words. Each command comes before its subcommands.
pub static HELP: LazyLock<BTreeMap<Vec<String>, String>> = LazyLock::new(|| {
    let mut waiting: Vec<_> = PROGRAMS.iter().map(|&program| vec![program.to_owned()]).collect();
    let mut all = BTreeMap::new();
    while let Some(words) = waiting.pop() {
        let mut command = Command::new(pontoon_lab::binary(&words[0]));
        // The help shows the values of environment variables, and wraps at $COLUMNS.
        let output = command.args(&words[1..]).arg("--help").env_clear().output().unwrap();
        assert!(output.status.success(), "{words:?}: {}", String::from_utf8_lossy(&output.stderr));
        let help = String::from_utf8(output.stdout).unwrap();
        waiting.extend(subcommands(&help).map(|name| [&words[..], &[name.to_owned()]].concat()));
        all.insert(words, help);
    }
    all
});

fn subcommands(help: &str) -> impl Iterator<Item = &str> {
    let section =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let names = section.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    names.filter(|name| !["", "help"].contains(name))
}
