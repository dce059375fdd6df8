//! Names, pins, garbage, and what crashes and power cuts leave.

use super::builder::{Random, digest, file};
use super::mock::{Mock, Reply};
use super::*;

#[test]
fn an_image_is_found_by_every_name_and_a_tag_follows_its_registry() {
    on_node(async |node| {
        let registry = Mock::start();
        let [old, new] = [1, 2].map(|seed| Image::of(&[Layer::noise(0, 10), Layer::noise(seed, 10)]));
        let (name, by_digest) = (registry.push("app:1", &old), format!("{}/app@{}", registry.host, old.digest()));
        pull(node, &by_digest).await.unwrap();
        assert!(status(node, &old.id).await.unwrap().repo_tags.is_empty());
        pull(node, &name).await.unwrap();
        let described = status(node, &name).await.unwrap();
        for other in [&by_digest, &old.id, &old.id[7..], &old.id[7..20], &old.id[..20]] {
            assert_eq!(status(node, other).await.as_ref(), Some(&described), "{other}");
        }

        registry.behave(|_, _| Reply::Honest);
        pull(node, &name).await.unwrap();
        assert_eq!(registry.requests().iter().map(|request| &*request.method).collect::<Vec<_>>(), ["HEAD"]);

        registry.push("app:1", &new);
        assert_eq!(pull(node, &name).await.unwrap(), new.id);
        assert!(registry.requests_for(&Layer::noise(0, 10)).is_empty());
        node.restart().await;
        assert_eq!(status(node, &name).await.unwrap().id, new.id);
        assert!(status(node, &by_digest).await.unwrap().repo_tags.is_empty());
        for image in [&name, &name, &by_digest] {
            remove(node, image).await;
        }
        until_store_is_empty().await;
    });
}

#[test]
fn a_container_keeps_its_layers_through_removal_and_restart() {
    on_node(async |node| {
        let (registry, layer, unused) = (Mock::start(), Layer::of(&[file("tmp/kept", "here")]), Layer::noise(1, 10));
        let name = registry.push("app:1", &on_busybox(std::slice::from_ref(&layer)));
        let pod = node.pod(PodSpec::on_host_network("holder")).await;
        let container = pod.start(ContainerSpec::sleeper("app").image(&name)).await;
        remove(node, &name).await;
        assert_eq!(status(node, &name).await, None);
        node.restart().await;

        // Once a later layer has come and gone, the collector has had its chance.
        remove(node, &pull(node, &registry.push("other:1", &Image::of(std::slice::from_ref(&unused)))).await.unwrap())
            .await;
        until("the unused layer is freed", async || !layer_folder(&unused).exists()).await;
        assert!(layer_folder(&layer).exists());
        assert_eq!(container.exec("cat /tmp/kept; stat -c ' %a' /tmp").await, "here 1777");
        pod.remove().await;
        until_store_is_empty().await;
    });
}

#[test]
fn a_power_cut_just_after_a_pull_leaves_the_image_whole() {
    on_node(async |node| {
        let folder = node.scratch.display();
        node.kill_daemon();
        sh(&format!("cd {folder}; mke2fs -q -t ext4 disk 64M; mount -o loop,commit=300 disk /var/lib/hull"));
        node.start_daemon().await;
        let content = Random(1).bytes(20_000);
        let name = Mock::start().push("app:1", &on_busybox(&[Layer::of(&[file("tmp/data", content.clone())])]));
        pull(node, &name).await.unwrap();

        // The copy has what reached the disk, and nothing that was only in the filesystem's memory.
        sh(&format!("cd {folder}; cp disk after-the-cut"));
        node.kill_daemon();
        sh(&format!("cd {folder}; umount -l /var/lib/hull; mount -o loop after-the-cut /var/lib/hull"));
        node.start_daemon().await;
        assert!(status(node, &name).await.is_some());
        assert_eq!(output_in(node, &name, "sha256sum </tmp/data").await, format!("{}  -", &digest(&content)[7..]));
        node.kill_daemon();
        sh("umount -l /var/lib/hull");
    });
}

#[test]
fn a_pull_that_is_killed_leaves_nothing_after_the_next_start() {
    on_node(async |node| {
        let (registry, layer) = (Mock::start(), Layer::noise(1, 2_000_000));
        let name = registry.push("app:1", &on_busybox(std::slice::from_ref(&layer)));
        registry.behave(move |request, _| if request.is_for(&layer) { Reply::Stall(1_000_000) } else { Reply::Honest });
        tokio::spawn(pull_over(node.channel(), name.clone(), None));
        let has_begun = |folder: &PathBuf| folder.join("fs/noise-1").exists();
        until("the layer is half written", async || entries(Path::new(STORE).join("work")).iter().any(has_begun)).await;
        node.restart().await;
        assert_eq!(status(node, &name).await, None);
        until_store_is_empty().await;
    });
}

#[test]
fn pulling_again_repairs_damage_and_other_images_survive() {
    on_node(async |node| {
        let registry = Mock::start();
        let layers = ["a", "b", "c", "d"].map(|word| Layer::of(&[file("word", word)]));
        let images = layers.clone().map(|layer| on_busybox(&[layer]));
        let names: Vec<_> =
            images.iter().map(|image| registry.push(&format!("app:{}", &image.id[7..]), image)).collect();
        for name in &names {
            pull(node, name).await.unwrap();
        }
        fs::write(format!("{STORE}/images/{}.json", &images[0].id[7..]), "{\"form").unwrap();
        fs::write(layer_folder(&layers[1]).join("layer.json"), "").unwrap();
        node.restart().await;
        fs::remove_dir_all(layer_folder(&layers[2]).join("fs")).unwrap();
        assert_eq!((status(node, &names[0]).await, status(node, &names[1]).await), (None, None));
        assert_contains(&node.daemon_log(), &images[0].id[7..]);
        assert_eq!(output_in(node, &names[3], "cat /word").await, "d");
        for (name, word) in names.iter().zip(["a", "b", "c"]) {
            pull(node, name).await.unwrap();
            assert_eq!(output_in(node, name, "cat /word").await, word);
        }
    });
}

#[test]
fn a_full_disk_fails_the_pull_and_still_allows_removal() {
    on_node(async |node| {
        node.kill_daemon();
        sh("mount -t tmpfs -o size=1m tmpfs /var/lib/hull");
        node.start_daemon().await;
        let registry = Mock::start();
        let small = registry.push("small:1", &Image::of(&[Layer::noise(1, 100_000)]));
        pull(node, &small).await.unwrap();
        assert_refused(node, &registry.push("large:1", &Image::of(&[Layer::noise(2, 2_000_000)])), "No space left")
            .await;
        until("the failed layer is gone", async || entries(Path::new(STORE).join("work")).is_empty()).await;
        sh("! cat /dev/zero >/var/lib/hull/filler");
        remove(node, &small).await;
        until_store_is_empty().await;
        node.kill_daemon();
        sh("umount -l /var/lib/hull");
    });
}

#[test]
fn the_kubelet_sees_pins_and_cannot_remove_what_other_pods_use() {
    on_node(async |node| {
        node.restart_with("[images]\npinned = ['nginx:1.25']").await;
        let mut kubelet = v1::image_service_client::ImageServiceClient::new(node.kubelet_channel());
        let (pinned, used, free) = (node.pull("nginx:1.25").await, node.pull(BUSYBOX).await, node.pull("nginx").await);
        node.pod(PodSpec::on_host_network("mine")).await.start(ContainerSpec::sleeper("app")).await;
        let listed = kubelet.list_images(v1::ListImagesRequest::default()).await.unwrap().into_inner().images;
        let is_pinned = |id: &String| listed.iter().find(|image| image.id == *id).unwrap().pinned;
        assert_eq!([&pinned, &used, &free].map(is_pinned), [true, true, false]);
        refused(kubelet.remove_image(v1::RemoveImageRequest { image: spec(&used) }).await, Code::FailedPrecondition);

        let reported = kubelet.image_fs_info(v1::Empty {}).await.unwrap().into_inner().image_filesystems.remove(0);
        let on_disk: u64 = sh(&format!("du -sB1 {STORE}/layers | cut -f1")).parse().unwrap();
        assert!(reported.used_bytes.unwrap().value.abs_diff(on_disk) < on_disk / 20);
        assert_eq!(reported.fs_id.unwrap().mountpoint, STORE);
    });
}
