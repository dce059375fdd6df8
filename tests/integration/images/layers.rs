//! What a container sees of its layers.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;

use serde_json::json;

use super::builder::{Entry, digest, file, folder, gzip, hard_link, symlink, tar};
use super::mock::Mock;
use super::stacks::{CAPABILITIES, random_stack};
use super::*;

/// Pushes busybox with these layers on top, and gives the image's name.
fn stack(layers: &[&[Entry]]) -> String {
    Mock::start().push("stack:1", &on_busybox(&layers.iter().map(|entries| Layer::of(entries)).collect::<Vec<_>>()))
}

fn xattrs(path: &Path) -> Vec<(String, Vec<u8>)> {
    let mut names = [0; 4096];
    let length = rustix::fs::llistxattr(path, &mut names).unwrap();
    let names =
        str::from_utf8(&names[..length]).unwrap().split_terminator('\0').filter(|name| *name != "security.selinux");
    let value = |name: &str| {
        let mut value = [0; 4096];
        let length = rustix::fs::lgetxattr(path, name, &mut value).unwrap();
        value[..length].to_vec()
    };
    let mut all: Vec<_> = names.map(|name| (name.to_owned(), value(name))).collect();
    all.sort();
    all
}

/// A line for everything under `t/`: type, mode, owner, attributes, time, content and hard links.
fn inventory(root: &Path) -> Vec<String> {
    let (mut lines, mut first_names, mut ahead) = (Vec::new(), HashMap::new(), vec![root.join("t")]);
    while let Some(path) = ahead.pop() {
        let (about, name) = (path.symlink_metadata().unwrap(), path.strip_prefix(root).unwrap().to_owned());
        let mut line = format!("{name:?} {:o} {}:{} {:?}", about.mode(), about.uid(), about.gid(), xattrs(&path));
        if about.is_dir() {
            let mut children = entries(&path);
            children.sort();
            ahead.extend(children);
        } else {
            let content = about.is_file().then(|| digest(&fs::read(&path).unwrap()));
            let first_name = first_names.entry(about.ino()).or_insert(name);
            line += &format!(" {} {content:?} {:?} = {first_name:?}", about.mtime(), path.read_link().ok());
        }
        lines.push(line);
    }
    lines
}

async fn assert_same_as_umoci(node: &Node, seeds: std::ops::Range<u64>) {
    let (registry, pod) = (Mock::start(), node.pod(PodSpec::on_host_network("random")).await);
    let busybox = Layer::busybox(&Node::images());
    for seed in seeds {
        let stack = random_stack(seed);
        let layers: Vec<_> = stack.iter().map(|entries| Layer::of(entries)).collect();
        let folder = node.scratch.join(seed.to_string());
        Image::of(&layers).write_layout(&folder.join("layout"), "it");
        sh(&format!("cd {}; umask 022; umoci unpack --image layout:it bundle", folder.display()));

        let name =
            registry.push(&format!("random:{seed}"), &Image::of(&[std::slice::from_ref(&busybox), &layers].concat()));
        let container = pod.start(ContainerSpec::sleeper(&format!("seed-{seed}")).image(&name)).await;
        let seen = inventory(Path::new(&format!("/proc/{}/root", container.pid().await)));
        let expected = inventory(&folder.join("bundle/rootfs"));
        let only = |ours: &[String], theirs: &[String]| {
            ours.iter().filter(|line| !theirs.contains(line)).cloned().collect::<Vec<_>>()
        };
        assert!(
            seen == expected,
            "seed {seed}: hull has {:#?}, umoci {:#?}",
            only(&seen, &expected),
            only(&expected, &seen)
        );
        container.remove().await;
    }
}

#[test]
fn random_stacks_look_as_umoci_unpacks_them() {
    on_node(async |node| assert_same_as_umoci(node, 0..10).await);
}

#[test]
fn whiteouts_hide_lower_layers_only_wherever_they_come() {
    on_node(async |node| {
        let lower =
            [file("t/gone", ""), file("t/opaque/old", ""), file("t/opaque/deep/old", ""), file("t/again/old", "")];
        let upper = [
            file("t/opaque/new", ""),
            file("t/opaque/deep/new", ""),
            file("t/opaque/.wh.old", ""),
            file("t/opaque/.wh..wh..opq", ""),
            file("t/again/new", ""),
            file("t/.wh.again", ""),
            file("t/.wh.gone", ""),
            file("t/alone/.wh.nothing", ""),
            file(".wh..wh.plnk/1", ""),
        ];
        let seen = output_in(
            node,
            &stack(&[&lower, &upper]),
            "cd /t; ls -A . alone again opaque opaque/deep | xargs; ls -A / | grep wh || true",
        )
        .await;
        assert_eq!(seen, ".: again alone opaque again: new alone: opaque: deep new opaque/deep: new");

        let layers = [Layer::of(&lower), Layer::of(&[file(".wh..wh..opq", "")]), Layer::busybox(&Node::images())];
        assert_eq!(
            output_in(node, &Mock::start().push("root:1", &Image::of(&layers)), "[ -e /t ] || echo hidden").await,
            "hidden"
        );
    });
}

#[test]
fn an_implied_folder_keeps_what_it_has_in_each_image() {
    on_node(async |node| {
        let shared = [file("tmp/x", ""), file("srv/data/x", ""), file("new/x", "")];
        let look = "stat -c '%a %u:%g' / /tmp /srv /srv/data /new | xargs";
        let owned = [
            folder("./").mode(0o751),
            folder("srv").mode(0o2770).owner(5, 6),
            folder("srv/data").mode(0o700).owner(7, 8),
        ];
        assert_eq!(
            output_in(node, &stack(&[&owned, &shared]), look).await,
            "751 0:0 1777 0:0 2770 5:6 700 7:8 755 0:0"
        );
        assert_eq!(output_in(node, &stack(&[&shared]), look).await, "755 0:0 1777 0:0 755 0:0 755 0:0 755 0:0");
    });
}

#[test]
fn setuid_bits_capabilities_links_and_volume_owners_survive() {
    on_node(async |node| {
        let lower = Layer::of(&[file("replaced", "old"), file("below", "lower")]);
        let upper = Layer::of(&[
            file("setuid", "new").mode(0o6755).owner(9, 9).xattr("security.capability", CAPABILITIES),
            hard_link("replaced", "setuid"),
            hard_link("across", "below"),
            folder("data").owner(1000, 1000).mode(0o700),
        ]);
        let config = json!({"Env": ["PATH=/bin"], "User": "1000:1000", "Volumes": {"/data": {}}});
        let image = Image::configured(&[Layer::busybox(&Node::images()), lower, upper], config);
        let pod = node.pod(PodSpec::on_host_network("owners")).await;
        let container = pod.start(ContainerSpec::sleeper("app").image(&Mock::start().push("app:1", &image))).await;
        let seen = container.exec("stat -c '%a %u %h' /replaced; cat /replaced /across; touch /data/mine").await;
        assert_eq!(seen, "6755 9 2\nnewlower");
        let path = format!("/proc/{}/root/setuid", container.pid().await);
        assert_eq!(xattrs(Path::new(&path)), [("security.capability".into(), CAPABILITIES.into())]);
    });
}

#[test]
fn two_hundred_layers_with_a_repeat_run_from_a_long_path() {
    on_node(async |node| {
        node.kill_daemon();
        let root = node.scratch.join("long-".repeat(40)).join("path-".repeat(40));
        node.start_daemon_as(node.hull().arg("serve").arg("--root").arg(&root)).await;
        let mut layers: Vec<_> =
            (0..198).map(|n| Layer::of(&[file(&format!("n/{n}"), ""), file("last", n.to_string())])).collect();
        layers.push(layers[7].clone());
        let name = Mock::start().push("tall:1", &on_busybox(&layers));
        assert_eq!(output_in(node, &name, "ls /n | wc -l; cat /last").await, "198\n7");
    });
}

#[test]
fn every_compression_and_tar_dialect_unpacks() {
    on_node(async |node| {
        let plain = |name: &str| tar(&[file(&format!("t/{name}"), "ok\n")]);
        let zstd = |part: &[u8]| zstd::encode_all(part, 3).unwrap();
        let skippable = [0x50, 0x2a, 0x4d, 0x18, 1, 0, 0, 0, 9];
        let mut layers = vec![
            Layer::packed(&plain("members"), "+gzip", |archive| archive.chunks(300).flat_map(gzip).collect()),
            Layer::packed(&plain("frames"), "+zstd", |archive| {
                [skippable.into(), zstd(&archive[..9]), zstd(&archive[9..])].concat()
            }),
            Layer::packed(&plain("mislabelled"), "+gzip", <[u8]>::to_vec),
            Layer::packed(&plain("unpadded")[..515], "+gzip", gzip),
            Layer::packed(&[], "+gzip", gzip),
        ];
        let dialects = [
            "v7",
            "ustar",
            "gnu -S",
            "oldgnu -S",
            "pax -S --sparse-version=0.0",
            "pax -S --sparse-version=0.1",
            "pax -S --pax-option=a=b",
        ];
        for (number, dialect) in dialects.iter().enumerate() {
            let folder = format!("s/{number}/{}", "deep/".repeat(if number == 0 { 0 } else { 24 }));
            sh(&format!(
                "cd {}; mkdir -p {folder}; for at in 1 3 5 7 9 11; do echo $at | dd of={folder}f bs=16k seek=$at status=none; done
                truncate -s 300000 {folder}f; tar -cf {number}.tar --format={dialect} s/{number}",
                node.scratch.display()
            ));
            layers.push(Layer::packed(&fs::read(node.scratch.join(format!("{number}.tar"))).unwrap(), "+gzip", gzip));
        }
        let look = "find s -type f | sort | xargs sha256sum";
        let seen =
            output_in(node, &Mock::start().push("forms:1", &on_busybox(&layers)), &format!("cat /t/*; {look}")).await;
        assert_eq!(seen, format!("{}{}", "ok\n".repeat(4), sh(&format!("cd {}; {look}", node.scratch.display()))));
    });
}

#[test]
fn no_entry_reaches_outside_its_layer_or_steers_overlayfs() {
    on_node(async |node| {
        let outside = node.scratch.join("outside");
        fs::create_dir(&outside).unwrap();
        fs::write(outside.join("secret"), "the host's").unwrap();
        let (host, climb) = (outside.to_str().unwrap(), "../".repeat(12));
        let snapshot = || sh(&format!("cd {host}; stat -c '%n %a %u %h %Z' . *; cat secret"));
        let before = snapshot();
        let lower = [file("real/lower", "")];
        let upper = [
            file(&format!("{climb}{host}/climbed"), ""),
            file(&format!("{host}/absolute"), ""),
            symlink("to-folder", host),
            file("to-folder/through", ""),
            file("to-folder/.wh.secret", ""),
            symlink("relative", &format!("{climb}{host}")),
            file("relative/around", ""),
            symlink("to-file", &format!("{host}/secret")),
            hard_link("to-link", "to-file"),
            file("to-file", "replaced").mode(0o777),
            folder("to-link").owner(9, 9),
            folder("swapped"),
            file("swapped/first", ""),
            symlink("swapped", host),
            file("swapped/second", ""),
            folder("real")
                .xattr("trusted.overlay.opaque", "y")
                .xattr("trusted.overlay.redirect", "/etc")
                .xattr("user.overlay.opaque", "y"),
        ];
        let seen = output_in(node, &stack(&[&lower, &upper]), &format!("ls -A {host} /real | xargs")).await;
        assert_eq!(seen, format!("/real: lower {host}: absolute around climbed second through"));
        assert!(xattrs(&layer_folder(&Layer::of(&upper)).join("fs/real")).is_empty());

        let refuse = async |entries: &[Entry], reason| assert_refused(node, &stack(&[entries]), reason).await;
        refuse(&[hard_link("stolen", &format!("{climb}{host}/secret"))], "which no layer has").await;
        refuse(&[symlink("out", host), hard_link("stolen", "out/secret")], "which no layer has").await;
        refuse(&[file("t/.wh...", "")], "a whiteout must name").await;
        refuse(&[symlink("loop", "loop"), file("loop/x", "")], "too many levels").await;
        refuse(&[symlink(".", host)], "the root must be a folder").await;
        refuse(&[file("x", "").owner(u32::MAX.into(), 0)], "out of range").await;
        refuse(&[file("x", "").xattr("user.big", vec![0; 2 << 20])], "limit").await;

        let layers = [Layer::busybox(&Node::images()), Layer::of(&[symlink("volume", host)])];
        let image = Image::configured(&layers, json!({"Env": ["PATH=/bin"], "Volumes": {"/volume": {}}}));
        assert_eq!(output_in(node, &Mock::start().push("volume:1", &image), "touch /volume/x; ls /volume/").await, "x");
        assert_eq!(snapshot(), before);
    });
}

mod heavy {
    use super::*;

    #[test]
    fn many_more_random_stacks_look_as_umoci_unpacks_them() {
        on_node(async |node| assert_same_as_umoci(node, 10..200).await);
    }

    /// `lab/debian` made the image, and took the same inventory of its source.
    #[test]
    fn a_debian_image_has_the_owners_modes_links_and_capabilities_of_its_source() {
        on_node(async |node| {
            let source = fs::read_to_string(Node::images().join("debian.txt")).unwrap();
            assert_contains(&source, "usr/bin/ping cap_net_raw");
            assert_contains(&source, "./usr/bin/passwd f 0:0 4755");
            let seen = output_in(node, "debian:bookworm", "/usr/local/bin/inventory").await;
            let difference = seen.lines().zip(source.lines()).find(|(seen, source)| seen != source);
            assert_eq!((difference, seen.lines().count()), (None, source.lines().count()));
        });
    }
}
