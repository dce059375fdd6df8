//! `hull image`.

use crate::images::builder::{file, symlink, tar};
use crate::images::mock::Mock;
use crate::images::*;

/// Runs a script in the scratch folder, where `hull` is the executable under test.
fn script(node: &Node, script: &str) -> String {
    sh(&format!("cd {}; hull() {{ {} \"$@\"; }}; {script}", node.scratch.display(), env!("CARGO_BIN_EXE_hull")))
}

fn failure(node: &Node, command: &str) -> String {
    script(node, &format!("if {command} 2>&1; then exit 1; fi"))
}

#[test]
fn pull_shows_bars_on_a_terminal_and_plain_lines_elsewhere() {
    on_node(async |node| {
        let layers = [Layer::noise(1, 5000), Layer::noise(2, 5000)];
        let (registry, image) = (Mock::start(), Image::of(&layers));
        let (base, name) = (registry.push("base:1", &Image::of(&layers[..1])), registry.push("app:1", &image));
        let on_terminal = script(
            node,
            &format!("TERM=xterm script -qec '{} image pull {base}' /dev/null", env!("CARGO_BIN_EXE_hull")),
        );
        assert!(on_terminal.contains('█') && on_terminal.contains(&layers[0].diff_id[7..19]), "{on_terminal}");

        assert_eq!(script(node, &format!("hull image pull {name} 2>progress")), image.id);
        let progress = fs::read_to_string(node.scratch.join("progress")).unwrap();
        assert_contains(&progress, &format!("{}  present", &layers[0].diff_id[7..19]));
        assert_contains(&progress, &format!("{}  done", &layers[1].diff_id[7..19]));
        assert!(!progress.contains('\x1b'));
        assert_contains(&failure(node, "hull image pull Not/../valid"), "invalid image name");
    });
}

#[test]
fn rm_and_prune_spare_what_is_pinned_or_in_use() {
    on_node(async |node| {
        script(node, "hull image pull -q --pin nginx:1.25; hull image pull -q nginx");
        node.pod(PodSpec::on_host_network("user")).await.start(ContainerSpec::sleeper("app")).await;
        node.restart().await;
        assert_contains(&failure(node, "hull image rm nginx:1.25"), "is pinned");
        assert_contains(
            &failure(node, "hull image rm absent busybox:1.36"),
            "no image \"absent\" (`hull image ls` lists them); image \"busybox:1.36\" is in use",
        );
        assert_contains(&script(node, "hull image prune"), "docker.io/library/nginx:latest");
        let listed = script(node, "hull image ls | awk '{print $1, $NF}'");
        assert_eq!(listed, "NAME STATE\ndocker.io/library/busybox:1.36 use\ndocker.io/library/nginx:1.25 pinned");
        script(node, "hull image unpin nginx:1.25; hull image prune; hull image rm --force busybox:1.36");
        assert_eq!(script(node, "hull image ls -q"), "");
    });
}

#[test]
fn every_archive_form_imports_and_runs_with_no_registry() {
    on_node(async |node| {
        let image = on_busybox(&[Layer::of(&[file("word", "imported")])]);
        image.write_layout(&node.scratch.join("layout"), "v1");
        script(
            node,
            "copy='skopeo --insecure-policy copy -q oci:layout:v1'
            $copy oci-archive:oci.tar:far.test/oci:v1; $copy docker-archive:saved.tar:far.test/saved:v1",
        );
        for (command, name) in [
            ("hull image import layout --name far.test/folder:v2 --pin", "far.test/folder:v2"),
            ("hull image import oci.tar --pin", "far.test/oci:v1"),
            ("hull image import saved.tar --pin", "far.test/saved:v1"),
            ("gzip -1 <saved.tar | hull image import - --name piped --pin", "docker.io/library/piped:latest"),
        ] {
            assert_contains(&script(node, command), name);
            assert_eq!(script(node, "hull image prune"), "");
            let stored = status(node, name).await.unwrap();
            assert!(stored.pinned && stored.id == image.id, "{stored:?}");
            assert_eq!(output_in(node, name, "cat /word").await, "imported");
            // The sandbox needed no image of its own.
            assert_eq!(script(node, "hull image ls -q"), image.id);
            remove(node, name).await;
            until_store_is_empty().await;
        }
    });
}

#[test]
fn a_bad_archive_is_refused_and_reads_nothing_outside_itself() {
    on_node(async |node| {
        let outside = node.scratch.join("outside.json");
        fs::write(&outside, r#"{"rootfs": {"diff_ids": []}}"#).unwrap();
        let list = file("manifest.json", r#"[{"Config": "config.json", "Layers": []}]"#);
        for (archive, reason) in [
            (tar(&[list, symlink("config.json", outside.to_str().unwrap())]), "No such file"),
            (tar(&[file("readme", "")]), "no image"),
            (tar(&[file("index.json", vec![0; 5000])])[..2000].into(), "ends inside a file"),
            (b"words ".repeat(200), "read the tar archive"),
        ] {
            fs::write(node.scratch.join("bad.tar"), archive).unwrap();
            assert_contains(&failure(node, "hull image import bad.tar"), reason);
        }
        assert_contains(&failure(node, "hull image import absent.tar"), "absent.tar: No such file");
        until_store_is_empty().await;
    });
}
