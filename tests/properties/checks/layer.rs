//! Layer unpacking: an archive is stored or refused, and touches nothing outside its folder. Needs root.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use hull::image::Policy;
use hull::image::unpack::{self, Budget};
use tar::{EntryType, Header};

/// Makes an archive with an entry for each line: a type byte, then the name, the link's target and the content,
/// separated by `|`. A fourth part overwrites the header, from 4 times its own first byte on. `@` stands for `outside`.
fn archive(input: &[u8], outside: &Path) -> Vec<u8> {
    let outside = outside.as_os_str().as_encoded_bytes();
    let input = input.split(|byte| *byte == b'@').collect::<Vec<_>>().join(outside);
    let mut archive = tar::Builder::new(Vec::new());
    for (kind, rest) in input.split(|byte| *byte == b'\n').filter_map(<[u8]>::split_first) {
        let mut parts = rest.splitn(4, |byte| *byte == b'|');
        let [name, link, content, patch] = [(); 4].map(|()| parts.next().unwrap_or_default());
        // A PAX record counts its own length.
        let record = |text| [format!("{:03} ", content.len() + 5).as_bytes(), text, b"\n"].concat();
        let content = if b"xg".contains(kind) { record(content) } else { content.to_vec() };
        let mut header = Header::new_gnu();
        header.set_entry_type(EntryType::new(*kind));
        header.set_size(content.len() as u64);
        header.set_mode(0o777);
        header.set_uid(7);
        header.set_gid(7);
        let (at, patch) = patch.split_first().map_or((0, patch), |(at, patch)| (4 * usize::from(*at), patch));
        for (at, bytes) in [(0, name), (157, link), (at, patch)] {
            header.as_mut_bytes().iter_mut().skip(at).zip(bytes).for_each(|(place, byte)| *place = *byte);
        }
        header.set_cksum();
        archive.append(&header, content.as_slice()).unwrap();
    }
    archive.into_inner().unwrap()
}

pub fn is_stored(input: &[u8]) -> bool {
    let outside = tempfile::tempdir().unwrap();
    let (work, victim) = (outside.path().join("w"), outside.path().join("a"));
    fs::create_dir(&work).and_then(|()| fs::write(&victim, "untouched")).unwrap();
    let facts = |path| {
        let file = fs::symlink_metadata(path).unwrap();
        (file.mode(), file.uid(), file.nlink(), file.len(), file.mtime(), file.ctime_nsec())
    };
    let before = [outside.path(), &victim].map(facts);

    let policy = Policy { max_unpacked_bytes: 1 << 20, ..Policy::default() };
    let (feed, unpacking) = unpack::start(&work, Budget::new(&policy), Default::default(), ()).unwrap();
    let feeding = async {
        feed.send(archive(input, outside.path()).into()).await;
        Ok(feed)
    };
    let unpacked = tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(unpacking.fed_by(feeding));

    assert_eq!([outside.path(), &victim].map(facts), before);
    let count = |folder: &Path| fs::read_dir(folder).unwrap().count();
    assert!(count(outside.path()) == 2 && count(&work) <= 1);
    unpacked.map(|layer| assert_eq!(count(layer.scratch.path()), 1)).is_ok()
}
