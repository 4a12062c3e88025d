//! The template that the user asks for on the command line.

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};
use pontoon_proxmox::conventions::{DEFAULT_HARDWARE, tag_set};
use pontoon_proxmox::{Checksum, GuestConfig, Params, VmId, VolumeId};
use url::Url;

pub const DISK: &str = "scsi0";
/// The start of the line in a VM's notes by which we know that we made it.
const MARK: &str = "pontoon-template/";
const COMPRESSED: [&str; 6] = ["xz", "gz", "bz2", "zst", "zip", "lzo"];

#[derive(Args, Clone, Debug)]
pub struct TemplateSpec {
    /// The name of the template. A PVEMachine refers to it with templateName
    #[arg(value_parser = dns_name)]
    pub name: String,
    /// The URL from which the Proxmox hosts download the disk image. The image must not be compressed
    #[arg(long, value_parser = web_address)]
    pub url: Url,
    /// The checksum that the image's publisher lists, written as sha256:HEX or sha512:HEX
    #[arg(long, value_name = "SUM")]
    pub checksum: Checksum,
    /// The disk format of the image [default: taken from the URL's file extension, where .img means qcow2]
    #[arg(long, value_enum)]
    format: Option<ImageFormat>,
    /// Put the template's disk on this Proxmox storage
    #[arg(long, value_name = "NAME", value_parser = identifier)]
    pub storage: String,
    /// Keep the downloaded image on this storage until it has been copied [default: a storage with the
    /// content type import]
    #[arg(long, value_name = "NAME", value_parser = identifier)]
    pub image_storage: Option<String>,
    /// Make the template on this Proxmox host [default: the host that already has it, or else the first host
    /// with the storage]
    #[arg(long, value_name = "HOST")]
    pub node: Option<String>,
    /// Make a copy of the template on each host that has the storage
    #[arg(long, conflicts_with = "node")]
    pub each_node: bool,
    /// Give the template this VMID. With --each-node, this is the first VMID to try [default: the first free
    /// VMID from 9000]
    #[arg(long, value_name = "N")]
    pub vmid: Option<VmId>,
    /// Give the template a network device on this bridge or VNet [default: none, because the provider adds
    /// each machine's devices]
    #[arg(long, value_name = "NAME", value_parser = identifier)]
    pub bridge: Option<String>,
    /// Add this Proxmox tag, which a templateSelector can match. Repeat the flag to add several
    #[arg(long = "tag", value_name = "TAG", value_delimiter = ',', value_parser = tag)]
    tags: Vec<String>,
    /// Put the template in this Proxmox resource pool, which must already exist [default: the token's own pool]
    #[arg(long, value_name = "NAME")]
    pub pool: Option<String>,
    /// One more line for the template's notes.
    #[arg(skip)]
    pub note: Option<String>,
}

#[derive(ValueEnum, Clone, Copy, Debug)]
enum ImageFormat {
    Qcow2,
    Raw,
    Vmdk,
}

/// What a VM's notes say about whose it is.
#[derive(Debug, PartialEq, Eq)]
pub enum TemplateMark {
    Ours,
    /// Made by this command, from the image with this sum.
    OtherImage(String),
    Newer,
    /// A copy of the notes, as on a clone, counts for nothing.
    Absent,
}

/// The words of the mark, after its start.
fn mark_in(notes: &str) -> Vec<&str> {
    let line = notes.lines().find_map(|line| line.trim().strip_prefix(MARK));
    line.unwrap_or_default().split_whitespace().collect()
}

/// The checksum of the image that Pontoon made this VM from, if it did.
pub fn marked_checksum(vmid: VmId, notes: &str) -> Option<Checksum> {
    match mark_in(notes)[..] {
        ["v1", marked, sum] if marked == vmid.to_string() => sum.parse().ok(),
        _ => None,
    }
}

impl TemplateSpec {
    /// With every other choice left to its default.
    pub fn new(name: String, url: Url, checksum: Checksum, storage: String) -> Self {
        Self {
            name,
            url,
            checksum,
            format: None,
            storage,
            image_storage: None,
            node: None,
            each_node: false,
            vmid: None,
            bridge: None,
            tags: Vec::new(),
            pool: None,
            note: None,
        }
    }

    /// The name includes the checksum, so a file of that name is never another image.
    pub fn file_name(&self) -> Result<String> {
        let ending = self.url.path().rsplit_once('.').map_or("", |(_, ending)| ending).to_lowercase();
        let format = match (self.format, ending.as_str()) {
            (_, ending) if COMPRESSED.contains(&ending) => {
                bail!("Proxmox cannot unpack a .{ending} disk image: give the URL of an uncompressed one")
            }
            (Some(ImageFormat::Qcow2), _) | (None, "qcow2" | "img") => "qcow2",
            (Some(ImageFormat::Raw), _) | (None, "raw") => "raw",
            (Some(ImageFormat::Vmdk), _) | (None, "vmdk") => "vmdk",
            (None, _) => bail!(
                "the URL does not end in .qcow2, .img, .raw or .vmdk: if it is a disk image, give --format"
            ),
        };
        Ok(format!("pontoon-{}-{:.16}.{format}", self.name, self.checksum.hex()))
    }

    /// The URL without a password or a signature, which is safe to print.
    pub fn public_url(&self) -> String {
        format!("{}{}", self.url.origin().ascii_serialization(), self.url.path())
    }

    pub fn options(&self, vmid: VmId, image: &VolumeId) -> Params {
        let (url, checksum) = (self.public_url(), &self.checksum);
        let note = self.note.as_ref().map(|note| format!("\n\n{note}")).unwrap_or_default();
        let notes = format!("Made by Pontoon from {url}\n\n{MARK}v1 {vmid} {checksum}{note}");
        Params::from_iter(DEFAULT_HARDWARE)
            .set("name", &self.name)
            .set("description", notes)
            .set("cores", 2)
            .set("memory", 2048)
            .set(DISK, format!("{}:0,import-from={image},discard=on,iothread=1", self.storage))
            .set("boot", format!("order={DISK}"))
            .maybe("net0", self.bridge.as_ref().map(|bridge| format!("virtio,bridge={bridge},mtu=1")))
            .maybe("tags", Some(self.tags.join(";")).filter(|tags| !tags.is_empty()))
            .maybe("pool", self.pool.as_ref())
    }

    pub fn mark_on(&self, vmid: VmId, config: &GuestConfig) -> TemplateMark {
        match mark_in(config.description())[..] {
            ["v1", marked, sum] if marked == vmid.to_string() => {
                match sum.parse() == Ok(self.checksum.clone()) {
                    true => TemplateMark::Ours,
                    false => TemplateMark::OtherImage(sum.into()),
                }
            }
            [] | ["v1", ..] => TemplateMark::Absent,
            _ => TemplateMark::Newer,
        }
    }

    /// How a template from an earlier run differs from what is asked for now.
    pub fn differences(&self, vmid: VmId, config: &GuestConfig) -> String {
        let storage = config.disk(DISK).and_then(|disk| disk.volume).map(|volume| volume.storage);
        let bridge = config.properties("net0").get("bridge").map(String::from);
        let differing = [
            ("--vmid", !self.each_node && self.vmid.is_some_and(|wanted| wanted != vmid)),
            ("--storage", storage.as_ref() != Some(&self.storage)),
            ("--bridge", self.bridge.is_some() && bridge != self.bridge),
            ("--tag", !tag_set(&self.tags).is_subset(&tag_set(&config.tags()))),
        ];
        let flags: Vec<_> =
            differing.into_iter().filter(|(_, differs)| *differs).map(|(flag, _)| flag).collect();
        flags.join(" and ")
    }
}

fn checked(text: &str, valid: bool, rule: &str) -> Result<String, String> {
    if valid { Ok(text.into()) } else { Err(rule.into()) }
}

fn is_word(text: &str, others: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
}

fn dns_name(text: &str) -> Result<String, String> {
    let valid = text.len() <= 63 && text.split('.').all(|label| is_word(label, "-") && !label.ends_with('-'));
    checked(
        text,
        valid,
        "Proxmox takes a name like a host's, such as debian-13: up to 63 letters, digits, '-' and '.'",
    )
}

/// It goes into a property string, where a comma would start another property.
fn identifier(text: &str) -> Result<String, String> {
    checked(text, is_word(text, "._-"), "use only letters, digits, '.', '_' and '-'")
}

fn tag(text: &str) -> Result<String, String> {
    checked(text, is_word(text, "_+.-"), "use only letters, digits, '_', '+', '.' and '-'")
}

pub fn web_address(text: &str) -> Result<Url, String> {
    let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    url.ok_or_else(|| "the hosts download it themselves, so give an http:// or https:// URL".into())
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct CommandLine {
        #[command(flatten)]
        spec: TemplateSpec,
    }

    const SUM: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

    fn spec(url: &str) -> TemplateSpec {
        CommandLine::parse_from([
            "",
            "debian",
            "--storage=s",
            "--checksum",
            &SUM.to_uppercase(),
            "--url",
            url,
        ])
        .spec
    }

    #[test]
    fn the_file_is_named_for_its_checksum_and_real_format() {
        for (file, format) in [("a.img", "qcow2"), ("a.1.QCOW2?x=a.xz", "qcow2"), ("a.raw", "raw")] {
            let name = spec(&format!("https://example.com/{file}")).file_name().unwrap();
            assert_eq!(name, format!("pontoon-debian-0123456789abcdef.{format}"));
        }
        for (file, cause) in
            [("a.raw.xz", "cannot unpack"), ("a.iso", "--format"), ("v1.2/latest", "--format")]
        {
            let error = spec(&format!("https://example.com/{file}")).file_name().unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }

    /// These lines are stored in users' templates, so they must keep their meaning.
    #[test]
    fn stored_marks_are_understood() {
        for (notes, expected) in [
            (format!("Edited.\n\npontoon-template/v1 9000 sha256:{SUM}\n"), TemplateMark::Ours),
            (format!("pontoon-template/v1 9001 sha256:{SUM}"), TemplateMark::Absent),
            ("pontoon-template/v1 9000 sha256:ff".into(), TemplateMark::OtherImage("sha256:ff".into())),
            (format!("pontoon-template/v2 9000 sha256:{SUM}"), TemplateMark::Newer),
            (String::new(), TemplateMark::Absent),
        ] {
            let config = GuestConfig::from_iter([("description", notes)]);
            assert_eq!(spec("http://example.com/a.img").mark_on(VmId::new(9000).unwrap(), &config), expected);
        }
    }
}
