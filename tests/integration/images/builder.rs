//! Makes layers and images byte by byte, including ones that no honest builder would write.

use std::collections::HashMap;
use std::fs;
use std::io::{Read, Write};
use std::path::Path;

use aws_lc_rs::digest::{SHA256, digest as hash};
use flate2::Compression;
use serde_json::{Value, json};
use tar::{EntryType, Header};

pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";
const LAYER: &str = "application/vnd.oci.image.layer.v1.tar";
pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

pub fn digest(content: &[u8]) -> String {
    format!("sha256:{}", hex::encode(hash(&SHA256, content)))
}

pub fn gzip(content: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

/// SplitMix64: the same numbers from the same seed, on every machine.
pub struct Random(pub u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.next() % limit as u64) as usize
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    pub fn bytes(&mut self, count: usize) -> Vec<u8> {
        std::iter::repeat_with(|| self.next().to_le_bytes()).flatten().take(count).collect()
    }
}

#[derive(Clone, Debug)]
pub struct Entry {
    kind: EntryType,
    path: String,
    target: String,
    content: Vec<u8>,
    mode: u32,
    owner: (u64, u64),
    xattrs: Vec<(String, Vec<u8>)>,
}

pub fn entry(kind: EntryType, path: &str) -> Entry {
    Entry {
        kind,
        path: path.into(),
        target: String::new(),
        content: Vec::new(),
        mode: 0o644,
        owner: (0, 0),
        xattrs: Vec::new(),
    }
}

pub fn file(path: &str, content: impl Into<Vec<u8>>) -> Entry {
    Entry { content: content.into(), ..entry(EntryType::Regular, path) }
}

pub fn folder(path: &str) -> Entry {
    entry(EntryType::Directory, path).mode(0o755)
}

pub fn symlink(path: &str, target: &str) -> Entry {
    Entry { target: target.into(), ..entry(EntryType::Symlink, path) }
}

pub fn hard_link(path: &str, target: &str) -> Entry {
    Entry { target: target.into(), ..entry(EntryType::Link, path) }
}

impl Entry {
    pub fn mode(self, mode: u32) -> Self {
        Self { mode, ..self }
    }

    pub fn owner(self, uid: u64, gid: u64) -> Self {
        Self { owner: (uid, gid), ..self }
    }

    pub fn xattr(mut self, name: &str, value: impl Into<Vec<u8>>) -> Self {
        self.xattrs.push((format!("SCHILY.xattr.{name}"), value.into()));
        self
    }

    /// Names go in as they are. Those too long for the header go in PAX records.
    fn append_to(&self, archive: &mut tar::Builder<Vec<u8>>) {
        let mut header = Header::new_ustar();
        let mut records: Vec<(&str, &[u8])> = self.xattrs.iter().map(|(key, value)| (&**key, &**value)).collect();
        let old = header.as_old_mut();
        for (key, text, field) in [("path", &self.path, &mut old.name), ("linkpath", &self.target, &mut old.linkname)] {
            match field.get_mut(..text.len()) {
                Some(field) => field.copy_from_slice(text.as_bytes()),
                None => records.push((key, text.as_bytes())),
            }
        }
        header.set_entry_type(self.kind);
        header.set_mode(self.mode);
        header.set_uid(self.owner.0);
        header.set_gid(self.owner.1);
        header.set_mtime(1_000_000 + self.content.len() as u64);
        header.set_size(self.content.len() as u64);
        header.set_cksum();
        archive.append_pax_extensions(records).unwrap();
        archive.append(&header, &self.content[..]).unwrap();
    }
}

pub fn tar(entries: &[Entry]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    entries.iter().for_each(|entry| entry.append_to(&mut archive));
    archive.into_inner().unwrap()
}

#[derive(Clone)]
pub struct Layer {
    pub blob: Vec<u8>,
    pub diff_id: String,
    pub media_type: String,
}

impl Layer {
    pub fn of(entries: &[Entry]) -> Self {
        Self::packed(&tar(entries), "+gzip", gzip)
    }

    pub fn packed(archive: &[u8], suffix: &str, compress: impl FnOnce(&[u8]) -> Vec<u8>) -> Self {
        Self { blob: compress(archive), diff_id: digest(archive), media_type: format!("{LAYER}{suffix}") }
    }

    /// One file, `/noise-<seed>`, that does not compress.
    pub fn noise(seed: u64, size: usize) -> Self {
        Self::packed(&tar(&[file(&format!("noise-{seed}"), Random(seed).bytes(size))]), "", <[u8]>::to_vec)
    }

    /// The only layer of the busybox image in the lab's registry folder.
    pub fn busybox(registry: &Path) -> Self {
        let root = registry.join("docker/registry/v2");
        let blob = |digest: &str| {
            fs::read(root.join(format!("blobs/sha256/{}/{}/data", &digest[7..9], &digest[7..]))).unwrap()
        };
        let link =
            fs::read_to_string(root.join("repositories/library/busybox/_manifests/tags/latest/current/link")).unwrap();
        let manifest: Value = serde_json::from_slice(&blob(&link)).unwrap();
        let (packed, mut archive) = (blob(manifest["layers"][0]["digest"].as_str().unwrap()), Vec::new());
        flate2::read::GzDecoder::new(&packed[..]).read_to_end(&mut archive).unwrap();
        Self::packed(&archive, "+gzip", |_| packed)
    }
}

/// A manifest or an index, with every blob under it.
#[derive(Clone, Default)]
pub struct Image {
    pub id: String,
    pub top: Value,
    pub blobs: HashMap<String, Vec<u8>>,
}

impl Image {
    pub fn of(layers: &[Layer]) -> Self {
        Self::configured(layers, json!({"Env": ["PATH=/bin"]}))
    }

    pub fn configured(layers: &[Layer], config: Value) -> Self {
        let mut image = Self::default();
        let diff_ids: Vec<_> = layers.iter().map(|layer| &layer.diff_id).collect();
        let document = json!({"os": "linux", "architecture": ARCHITECTURE, "config": config, "rootfs": {"type": "layers", "diff_ids": diff_ids}});
        let config = image.add("application/vnd.oci.image.config.v1+json", document.to_string().into());
        let layers: Vec<_> = layers.iter().map(|layer| image.add(&layer.media_type, layer.blob.clone())).collect();
        image.id = config["digest"].as_str().unwrap().into();
        image.with_top(MANIFEST, json!({"config": config, "layers": layers}))
    }

    /// An index of images by `os/architecture[/variant]`.
    pub fn index(entries: &[(&str, &Image)]) -> Self {
        let mut index = Self::default();
        let mut manifests = Vec::new();
        for (platform, image) in entries {
            let parts: Vec<_> = platform.split('/').chain([""]).collect();
            let mut descriptor = image.top.clone();
            descriptor["platform"] = json!({"os": parts[0], "architecture": parts[1], "variant": parts[2]});
            manifests.push(descriptor);
            index.blobs.extend(image.blobs.clone());
        }
        index.with_top(INDEX, json!({"manifests": manifests}))
    }

    pub fn with_top(mut self, media_type: &str, mut document: Value) -> Self {
        document["schemaVersion"] = 2.into();
        document["mediaType"] = media_type.into();
        self.top = self.add(media_type, document.to_string().into());
        self
    }

    pub fn digest(&self) -> &str {
        self.top["digest"].as_str().unwrap()
    }

    pub fn manifest(&self) -> Value {
        serde_json::from_slice(&self.blobs[self.digest()]).unwrap()
    }

    fn add(&mut self, media_type: &str, content: Vec<u8>) -> Value {
        let descriptor = json!({"mediaType": media_type, "digest": digest(&content), "size": content.len()});
        self.blobs.insert(digest(&content), content);
        descriptor
    }

    /// Writes an OCI layout in which the image has the name `name`.
    pub fn write_layout(&self, folder: &Path, name: &str) {
        fs::create_dir_all(folder.join("blobs/sha256")).unwrap();
        for (digest, content) in &self.blobs {
            fs::write(folder.join("blobs/sha256").join(&digest[7..]), content).unwrap();
        }
        let mut top = self.top.clone();
        top["annotations"] = json!({"org.opencontainers.image.ref.name": name});
        fs::write(folder.join("index.json"), json!({"schemaVersion": 2, "manifests": [top]}).to_string()).unwrap();
        fs::write(folder.join("oci-layout"), r#"{"imageLayoutVersion": "1.0.0"}"#).unwrap();
    }
}
