//! Checks one value of an option, and gives it the one spelling that the record keeps.

use std::fmt::Display;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use ipnet::{Ipv4Net, Ipv6Net};
use pontoon_proto::{AddressRange, Family, parse_network};
use regex::Regex;

pub fn of_type<T: FromStr + Display>(text: &str, expected: &str) -> Result<String> {
    Ok(text.parse::<T>().map_err(|_| anyhow!("write {expected}"))?.to_string())
}

pub fn address(text: &str) -> Result<String> {
    of_type::<Ipv4Addr>(text, "an IPv4 address, such as 192.0.2.10")
}

pub fn address_and_optional_prefix(text: &str) -> Result<String> {
    if text.contains('/') { of_type::<Ipv4Net>(text, "it like 192.0.2.10/24") } else { address(text) }
}

pub fn address6(text: &str) -> Result<String> {
    of_type::<Ipv6Addr>(text, "an IPv6 address, such as 2001:db8::1")
}

pub fn address6_and_prefix(text: &str) -> Result<String> {
    of_type::<Ipv6Net>(text, "it like 2001:db8::10/64")
}

pub fn range(text: &str, family: Family) -> Result<String> {
    let range: AddressRange = text.parse()?;
    ensure!(range.family() == family, "it must be {family}");
    Ok(range.to_string())
}

pub fn block(text: &str) -> Result<String> {
    Ok(parse_network(text)?.to_string())
}

pub fn subnet(text: &str, family: Family, prefixes: RangeInclusive<u8>) -> Result<String> {
    let network = parse_network(text)?;
    ensure!(Family::of(network.addr()) == family, "it must be {family}");
    ensure!(
        prefixes.contains(&network.prefix_len()),
        "its prefix must be from /{} to /{}",
        prefixes.start(),
        prefixes.end()
    );
    Ok(network.to_string())
}

pub fn number(text: &str, allowed: RangeInclusive<u32>) -> Result<String> {
    let number = text.parse().ok().filter(|number| allowed.contains(number));
    Ok(number
        .with_context(|| format!("it must be a number from {} to {}", allowed.start(), allowed.end()))?
        .to_string())
}

fn matching(text: &str, pattern: &str, rule: &'static str) -> Result<String> {
    ensure!(Regex::new(&format!("^(?:{pattern})$"))?.is_match(text), rule);
    Ok(text.into())
}

pub fn installation_name(text: &str) -> Result<String> {
    matching(text, "[a-z][a-z0-9]{1,15}", "use 2 to 16 lower-case letters and digits, starting with a letter")
}

pub fn sdn_id(text: &str) -> Result<String> {
    matching(text, "[a-zA-Z][a-zA-Z0-9]{1,7}", "use 2 to 8 letters and digits, starting with a letter")
}

pub fn plain(text: &str) -> Result<String> {
    matching(text, "[a-zA-Z0-9][a-zA-Z0-9_.-]*", "use letters, digits and - _ .")
}

pub fn os_template(text: &str) -> Result<String> {
    matching(
        text,
        "[a-zA-Z][a-zA-Z0-9_.-]*:vztmpl/[a-zA-Z0-9_.+-]+",
        "write it like local:vztmpl/NAME.tar.zst",
    )
}

pub fn api_url(text: &str) -> Result<String> {
    matching(
        text,
        r"https://[a-zA-Z0-9.:\[\]-]+(/api2/json)?/?",
        "write it like https://pve1.example.com:8006",
    )
}

pub fn image_url(text: &str) -> Result<String> {
    matching(text, "https?://[!-~]+", "write it like https://example.com/image.qcow2")
}

pub fn checksum(text: &str) -> Result<String> {
    text.parse::<pontoon_proxmox::Checksum>()?;
    Ok(text.into())
}

pub fn path(text: &str) -> Result<String> {
    ensure!(!text.contains(char::is_control), "it has a control character");
    let absolute = std::path::absolute(text)?.components().collect::<std::path::PathBuf>();
    Ok(absolute.to_str().context("the current folder's name is not UTF-8")?.into())
}
