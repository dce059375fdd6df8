//! A failure or a killed daemon at every step of a pull, and layers that are damaged at random.

use crate::images::builder::{Random, file, gzip, tar};
use crate::images::mock::Mock;
use crate::images::stacks::random_stack;
use crate::images::*;

#[test]
fn after_a_fault_at_any_step_the_image_is_whole_or_absent() {
    on_node(async |node| {
        let name = Mock::start().push("app:1", &on_busybox(&[Layer::of(&[file("tmp/word", "whole")])]));
        for action in ["error", "kill"] {
            for point in ["image.staged", "image.flushed", "image.layer-stored", "image.stored", "image.recorded"] {
                let trigger = Path::new(Node::FAULTS).join(point);
                fs::write(&trigger, action).unwrap();
                assert!(pull(node, &name).await.is_err() && !trigger.exists(), "{action} at {point}");
                if action == "kill" {
                    node.restart().await;
                }
                assert_eq!(status(node, &name).await.is_some(), point == "image.recorded", "{action} at {point}");
                if point != "image.recorded" {
                    until_store_is_empty().await;
                }
                assert_eq!(output_in(node, &name, "cat /tmp/word; stat -c ' %a' /tmp").await, "whole 1777");
                remove(node, &name).await;
                until_store_is_empty().await;
            }
        }
    });
}

/// Changes a few bytes of some headers, and mends their checksums so that the change is acted on.
fn damage(mut archive: Vec<u8>, random: &mut Random) -> Vec<u8> {
    for _ in 0..1 + random.below(4) {
        let start = 512 * random.below(archive.len() / 512 - 2);
        let block = &mut archive[start..start + 512];
        let is_header = block[257..262] == *b"ustar";
        // Mostly the name, the size, the type and the link's target.
        let place = [random.below(8), 124 + random.below(12), 156, 157 + random.below(8), random.below(512)];
        block[random.pick(&place)] = random.pick(b"./\0\xff\x80 \n0123567xgLKS");
        if is_header {
            block[148..156].fill(b' ');
            let sum: u32 = block.iter().map(|byte| u32::from(*byte)).sum();
            block[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
        }
    }
    archive
}

#[test]
fn damaged_archives_are_stored_or_refused_and_crash_nothing() {
    on_node(async |node| {
        let (registry, mut stored) = (Mock::start(), 0);
        let cases = setting("HULL_TEST_ARCHIVES", 400);
        for seed in 0..cases as u64 {
            let random = &mut Random(seed);
            let damaged = |entries: &Vec<_>| Layer::packed(&damage(tar(entries), random), "+gzip", gzip);
            let layers: Vec<_> = random_stack(seed).iter().take(2).map(damaged).collect();
            match pull(node, &registry.push("damaged:1", &Image::of(&layers))).await {
                Ok(id) => {
                    stored += 1;
                    remove(node, &id).await;
                }
                Err(status) => assert!(status.message().starts_with("pull "), "seed {seed}: {status}"),
            }
            assert!(!node.daemon_log().contains("panicked"), "seed {seed}");
        }
        assert!(0 < stored && stored < cases, "{stored} of {cases} were stored");
        until_store_is_empty().await;
    });
}

#[test]
fn a_lost_layer_costs_a_running_container_no_other_and_a_lost_top_is_rebuilt() {
    on_node(async |node| {
        let layers = ["a", "b"].map(|word| Layer::of(&[file(&format!("tmp/{word}"), word)]));
        let name = Mock::start().push("app:1", &on_busybox(&layers));
        node.pull(&name).await;
        let is_top = |folder: &PathBuf| folder.to_string_lossy().contains("/top-");
        fs::remove_dir_all(entries(Path::new(STORE).join("layers")).into_iter().find(is_top).unwrap()).unwrap();
        node.restart().await;
        assert_eq!(status(node, &name).await, None);
        let container =
            node.pod(PodSpec::on_host_network("app")).await.start(ContainerSpec::sleeper("app").image(&name)).await;

        fs::write(layer_folder(&layers[0]).join("layer.json"), "").unwrap();
        node.restart().await;
        // Once a later layer has come and gone, the collector has had its chance.
        let later = Layer::noise(1, 10);
        remove(node, &node.pull(&Mock::start().push("later:1", &Image::of(std::slice::from_ref(&later)))).await).await;
        until("the later layer is freed", async || !layer_folder(&later).exists()).await;
        assert!(layer_folder(&layers[1]).exists());
        assert_eq!(container.exec("cat /tmp/a /tmp/b; stat -c ' %a' /tmp").await, "ab 1777");
    });
}
