//! Whatever a page points at exists.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use pontoon_e2e::read;
use regex::Regex;

use crate::manual::{PAGES, Page, assert_none, files, root};

/// The file that a link names, by its path in the checkout.
fn target(page: &Page, link: &str) -> Option<PathBuf> {
    let file = link.split('#').next()?;
    if file.is_empty() {
        return Some(page.path.clone());
    }
    let found = root().join(&page.path).parent()?.join(file).canonicalize().ok()?;
    found.strip_prefix(root()).ok().map(Path::to_owned)
}

fn broken_links(page: &Page) -> Vec<String> {
    let leads_somewhere = |link: &str| match (target(page, link), link.split_once('#')) {
        (None, _) => false,
        (Some(_), None) => true,
        (Some(file), Some((_, anchor))) => {
            PAGES.iter().any(|other| other.path == file && other.anchors.contains(anchor))
        }
    };
    page.links.iter().filter(|link| !link.contains("://") && !leads_somewhere(link)).cloned().collect()
}

/// Nothing of ours is published, so only the reader's own registry or server can have it, or the placeholder OWNER.
fn unpublished(text: &str) -> Vec<&str> {
    // The last two are prefixes of labels, and no hosts.
    const HARMLESS: [&str; 5] = ["example.com", ".example", ".test", ".pontoon", ".x-k8s.io"];
    let is_public = |word: &&str| {
        let host = word.rsplit("://").next().unwrap().split([':', '/']).next().unwrap();
        let is_domain = host.rsplit_once('.').is_some_and(|(name, ending)| {
            !name.is_empty() && ending.len() > 1 && ending.chars().all(|letter| letter.is_ascii_lowercase())
        });
        word.contains('/') && is_domain && !HARMLESS.iter().any(|ending| host.ends_with(ending))
    };
    let words = text.split(|letter: char| letter.is_whitespace() || "`'\"()<>[]=,".contains(letter));
    words
        .filter(|word| word.contains("pontoon") || word.contains("Pontoon"))
        .filter(is_public)
        .filter(|word| !word.contains("/OWNER/"))
        .collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let faults = |page: &'static Page| broken_links(page).into_iter().map(|link| page.fault(link));
    assert_none(PAGES.iter().flat_map(faults));
}

#[test]
fn a_missing_file_or_heading_is_found() {
    let text = "[a](docs/guides/pools.md#add-a-pool) [b](docs/guides/pols.md) [c](docs/guides/pools.md#add-a-pol) [d](#none) `[e](f)`";
    let page = Page::parse(text.into(), "README.md".into());
    assert_eq!(broken_links(&page), ["docs/guides/pols.md", "docs/guides/pools.md#add-a-pol", "#none"]);
}

#[test]
fn the_index_lists_every_page_of_the_manual() {
    let index = PAGES.iter().find(|page| page.path == Path::new("docs/README.md")).unwrap();
    let listed: BTreeSet<_> =
        index.links.iter().filter_map(|link| target(index, link)).chain([index.path.clone()]).collect();
    let unlisted = PAGES.iter().filter(|page| page.path.starts_with("docs") && !listed.contains(&page.path));
    assert_none(unlisted.map(|page| page.fault("docs/README.md has no link to it")));
}

#[test]
fn every_path_of_the_checkout_that_a_page_names_exists() {
    let path =
        r"(?m)(?:^| )((?:scripts|docs|chart|capi|ccm|lbagent|manager|proto|tests)/[A-Za-z0-9_./-]*)(?: |$)";
    let path = Regex::new(path).unwrap();
    let mut faults = Vec::new();
    for page in PAGES.iter() {
        let named = page.code.iter().flat_map(|code| path.captures_iter(code));
        faults.extend(
            named.filter(|found| !root().join(&found[1]).exists()).map(|found| page.fault(&found[1])),
        );
    }
    assert_none(faults);
}

#[test]
fn nothing_names_a_url_or_an_image_of_ours_that_does_not_exist() {
    let manifests =
        ["chart", "capi"].map(|folder| ["yaml", "json", "txt"].map(|kind| files(folder, kind)).concat());
    let paths = [files("", "md"), manifests.concat()].concat();
    let mut faults = Vec::new();
    for path in paths {
        faults.extend(unpublished(&read(&path)).iter().map(|place| format!("{}: {place}", path.display())));
    }
    assert_none(faults);
}

#[test]
fn a_public_place_is_told_from_the_readers_own() {
    let public = " https://github.com/pontoon/pontoon ghcr.io/a/pontoon-ccm:1 oci://quay.io/pontoon https://pontoon.dev/";
    assert_eq!(unpublished(public).len(), 4);
    let own =
        " registry.example.com:5000/pontoon-ccm localhost/pontoon-ccm lb.pontoon/ips https://k3s.io/install";
    assert_eq!(unpublished(own), [""; 0]);
}
