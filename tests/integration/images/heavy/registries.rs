//! Registries that stall, lie, throttle or are gone.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::try_join_all;
use serde_json::json;

use crate::images::builder::{ARCHITECTURE, MANIFEST, file};
use crate::images::mock::{Mock, Reply};
use crate::images::*;

/// Long enough that an honest registry on a busy machine never counts as stalled.
const IMPATIENT: &str = "[images]\nstall_timeout_seconds = 5\n";

fn noisy_layers(count: u64) -> Vec<Layer> {
    (0..count).map(|seed| Layer::noise(seed, 100_000)).collect()
}

#[test]
fn a_broken_download_resumes_where_it_stopped() {
    on_node(async |node| {
        node.restart_with(IMPATIENT).await;
        let (registry, layers) = (Mock::start(), noisy_layers(4));
        let name = registry.push("app:1", &Image::of(&layers));
        let known = layers.clone();
        registry.behave(move |request, earlier| {
            match (known.iter().position(|layer| request.is_for(layer)), earlier) {
                (Some(0), _) | (Some(3), 0) => Reply::Cut(30_000),
                (Some(1), 0) => Reply::Stall(30_000),
                (Some(2), 0) => Reply::Trickle(30_000),
                (Some(3), _) => Reply::IgnoreRange,
                _ => Reply::Honest,
            }
        });
        pull(node, &name).await.unwrap();
        let ranges = |index| {
            registry
                .requests_for(&layers[index])
                .iter()
                .map(|request| request.header("range").to_owned())
                .collect::<Vec<_>>()
        };
        assert_eq!(ranges(0), ["", "bytes=30000-", "bytes=60000-", "bytes=90000-"]);
        assert_eq!(ranges(1), ["", "bytes=30000-"]);
        let resumed_at: usize = ranges(2)[1].trim_matches(|c: char| !c.is_ascii_digit()).parse().unwrap();
        assert!((30_000..31_000).contains(&resumed_at), "{resumed_at}");
        assert_eq!(ranges(3), ["", "bytes=30000-"]);
    });
}

#[test]
fn a_registry_that_never_delivers_ends_in_a_clear_error() {
    on_node(async |node| {
        node.restart_with("[images]\nstall_timeout_seconds = 2").await;
        let (registry, layer) = (Mock::start(), Layer::noise(0, 100_000));
        let name = registry.push("app:1", &Image::of(std::slice::from_ref(&layer)));
        registry.behave(move |request, _| if request.is_for(&layer) { Reply::Trickle(0) } else { Reply::Honest });
        assert_refused(node, &name, "the download stalled for 2s").await;
        registry.behave(|_, _| Reply::Silence);
        let message = refused(pull(node, &name).await, Code::Unknown);
        assert!(message.starts_with("RegistryUnavailable") && message.contains("no answer within 2s"), "{message}");
        registry.behave(|request, _| Reply::status(307, format!("Location: {}", request.target)));
        assert_refused(node, &name, "more than 10 redirects").await;
        registry.behave(|_, _| Reply::Honest);
        assert_refused(node, &format!("{}/absent", registry.host), "404 Not Found: unknown [31mobject").await;
        until_store_is_empty().await;
    });
}

#[test]
fn a_busy_registry_is_asked_again_after_the_pause_it_names() {
    on_node(async |node| {
        let registry = Mock::start();
        let name = registry.push("app:1", &Image::of(&noisy_layers(1)));
        registry.behave(|request, earlier| match (request.target.contains("manifests"), earlier) {
            (true, 0) => Reply::status(429, "Retry-After: 1"),
            (false, 0 | 1) => Reply::status(503, "Server: tired"),
            _ => Reply::Honest,
        });
        let began = std::time::Instant::now();
        pull(node, &name).await.unwrap();
        assert!(began.elapsed() >= Duration::from_secs(1));
        remove(node, &name).await;
        registry.behave(|_, _| Reply::status(429, "Retry-After: 21600"));
        assert_refused(node, &name, "429 Too Many Requests").await;
        assert_eq!(registry.requests().len(), 1);
    });
}

#[test]
fn a_dead_mirror_costs_one_timeout_and_a_partial_one_is_made_up_for() {
    on_node(async |node| {
        let (dead, partial, origin, layers) = (Mock::start(), Mock::start(), Mock::start(), noisy_layers(5));
        let image = Image::of(&layers);
        let name = origin.push("app:1", &image);
        partial.push("cache/app:1", &image);
        dead.behave(|_, _| Reply::Silence);
        let lacking = layers[0].clone();
        partial.behave(
            move |request, _| if request.is_for(&lacking) { Reply::status(404, "X: y") } else { Reply::Honest },
        );
        let mirrors = format!("mirrors = ['http://{}', 'http://{}/cache']", dead.host, partial.host);
        node.restart_with(&format!("{IMPATIENT}[registry.'{}']\n{mirrors}", origin.host)).await;

        assert_eq!(pull(node, &name).await.unwrap(), image.id);
        assert_eq!(dead.requests().len(), 1);
        assert_eq!(
            partial.requests()[0].target,
            format!("/v2/cache/app/manifests/1?ns={}", origin.host.replace(':', "%3A"))
        );
        assert_eq!((origin.requests().len(), origin.requests_for(&layers[0]).len()), (1, 1));
        assert_eq!(status(node, &name).await.unwrap().repo_tags, [name]);
    });
}

#[test]
fn plain_http_and_proxies_take_a_setting_that_needs_no_restart() {
    on_node(async |node| {
        // The node's own address, which is not loopback.
        let (registry, proxy) = (Mock::start_at(&std::env::var("NODE_IP").unwrap()), Mock::start());
        let image = Image::of(&noisy_layers(1));
        let name = registry.push("app:1", &image);
        assert_refused(node, &name, &format!("https://{}", registry.host)).await;
        assert!(registry.requests().is_empty());

        proxy.push("app:1", &image);
        let proxied = format!("[registry.'far.test']\nplain_http = true\nproxy = 'http://{}'", proxy.host);
        node.set_settings(&format!("[registry.'{}']\nplain_http = true\n{proxied}", registry.host));
        until("the settings are read again", async || pull(node, &name).await.is_ok()).await;
        pull(node, "far.test/app:1").await.unwrap();
        assert_eq!(proxy.requests()[0].target, "http://far.test/v2/app/manifests/1");
    });
}

#[test]
fn cancelling_a_pull_frees_its_connections_and_its_files() {
    on_node(async |node| {
        let (registry, layers) = (Mock::start(), noisy_layers(3));
        let name = registry.push("app:1", &Image::of(&layers));
        let (finished, slow) = (layers[0].clone(), layers.clone());
        registry.behave(move |request, _| {
            if slow[1..].iter().any(|layer| request.is_for(layer)) { Reply::Trickle(50_000) } else { Reply::Honest }
        });
        let pulling = tokio::spawn(pull_over(node.channel(), name, None));
        let under_way =
            async || entries(Path::new(STORE).join("work")).len() == 3 && registry.requests_for(&finished).len() == 1;
        until("all layers are under way", under_way).await;
        pulling.abort();
        until_store_is_empty().await;
        until("the connections close", async || registry.connections() == 0).await;
    });
}

#[test]
fn ten_pulls_fetch_each_layer_once_even_if_the_first_gives_up() {
    on_node(async |node| {
        let (registry, layers) = (Mock::start(), noisy_layers(3));
        let image = Image::of(&layers);
        let name = registry.push("app:1", &image);
        let open = Arc::new(AtomicBool::new(false));
        let (gate, gated) = (open.clone(), layers.clone());
        registry.behave(move |request, _| {
            while gated.iter().any(|layer| request.is_for(layer)) && !gate.load(Relaxed) {
                std::thread::sleep(Duration::from_millis(5));
            }
            Reply::Honest
        });
        let start = || tokio::spawn(pull_over(node.channel(), name.clone(), None));
        let first = start();
        until("the first pull asks for every layer", async || registry.requests().len() == 5).await;
        let others: Vec<_> = (0..9).map(|_| start()).collect();
        until("the others have the configuration", async || {
            registry.requests().len() == 5 + 9 * 2 && registry.connections() == 3
        })
        .await;
        // Nothing shows that a pull has joined a download, so the daemon gets time in which it is seen to run.
        for _ in 0..20 {
            status(node, &name).await;
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        first.abort();
        // A call on the same connection, so the daemon has seen the first caller leave.
        status(node, &name).await;
        open.store(true, Relaxed);
        for id in try_join_all(others).await.unwrap() {
            assert_eq!(id.unwrap(), image.id);
        }
        assert_eq!(layers.iter().map(|layer| registry.requests_for(layer).len()).collect::<Vec<_>>(), [1, 1, 1]);
    });
}

#[test]
fn content_that_does_not_match_its_digest_is_never_stored() {
    on_node(async |node| {
        let (registry, layer) = (Mock::start(), Layer::noise(1, 5000));
        let image = Image::of(std::slice::from_ref(&layer));
        let name = registry.push("app:1", &image);
        let swap = |digest: String, content: Vec<u8>| {
            registry.behave(move |request, _| {
                if request.target.contains(&digest) { Reply::body(content.clone()) } else { Reply::Honest }
            });
        };
        swap(layer.diff_id.clone(), Layer::noise(2, 5000).blob);
        assert_refused(node, &name, "check the blob: digest mismatch").await;
        swap(layer.diff_id.clone(), Layer::noise(2, 9000).blob);
        assert_refused(node, &name, "longer than").await;
        swap(image.id.clone(), b"{}".into());
        assert_refused(node, &name, "digest mismatch").await;
        swap(image.digest().into(), b"{}".into());
        assert_refused(node, &format!("{}/app@{}", registry.host, image.digest()), "digest mismatch").await;

        let impostor = Layer { diff_id: layer.diff_id.clone(), ..Layer::of(&[file("other", "content")]) };
        assert_refused(node, &registry.push("impostor:1", &Image::of(&[impostor])), "check the unpacked archive").await;
        let mut cut = Layer::of(&[file("a", vec![7; 9000])]);
        cut.blob.truncate(cut.blob.len() / 2);
        assert_refused(node, &registry.push("cut:1", &Image::of(&[cut])), "decompress").await;
        until_store_is_empty().await;
    });
}

#[test]
fn an_index_gives_the_image_for_this_machine() {
    on_node(async |node| {
        let registry = Mock::start();
        let [ours, other] = [1, 2].map(|seed| Image::of(&[Layer::noise(seed, 10)]));
        let ours = ours.clone().with_top("application/vnd.docker.distribution.manifest.v2+json", ours.manifest());
        let (windows, newer) = (format!("windows/{ARCHITECTURE}"), format!("linux/{ARCHITECTURE}/v99"));
        let foreign = [("unknown/unknown", &other), ("linux/mips", &other), (&*windows, &other), (&*newer, &other)];
        assert_refused(node, &registry.push("foreign:1", &Image::index(&foreign)), "linux/mips").await;

        let index = Image::index(&[&foreign[..], &[(&format!("linux/{ARCHITECTURE}"), &ours)]].concat());
        let name = registry.push("app:1", &index);
        assert_eq!(pull(node, &name).await.unwrap(), ours.id);
        assert_eq!(
            status(node, &name).await.unwrap().repo_digests,
            [format!("{}/app@{}", registry.host, index.digest())]
        );
    });
}

#[test]
fn images_past_a_limit_are_refused_by_name() {
    on_node(async |node| {
        node.restart_with("[images]\nmax_layers = 3\nmax_unpacked_bytes = 1000000\nmax_files = 20").await;
        let registry = Mock::start();
        let refuse = async |image: Image, reason| assert_refused(node, &registry.push("app:1", &image), reason).await;
        refuse(Image::of(&noisy_layers(4)), "images.max_layers").await;
        assert_eq!(registry.requests().len(), 2);
        refuse(Image::of(&[Layer::of(&[file("zeros", vec![0; 2_000_000])])]), "images.max_unpacked_bytes").await;
        let files: Vec<_> = (0..21).map(|number| file(&number.to_string(), "")).collect();
        refuse(Image::of(&[Layer::of(&files)]), "images.max_files").await;
        refuse(Image::default().with_top(MANIFEST, json!({"padding": " ".repeat(4 << 20)})), "limit of 4194304 bytes")
            .await;
        let chart = Layer { media_type: "application/wasm".into(), ..Layer::noise(0, 1) };
        refuse(Image::of(&[chart]), "not a tar archive").await;
        registry.behave(|_, _| Reply::body(r#"{"schemaVersion": 1, "fsLayers": []}"#));
        refuse(Image::of(&[]), "schema version 1").await;
        until_store_is_empty().await;
    });
}

#[test]
fn a_mirror_with_wrong_content_is_passed_over() {
    on_node(async |node| {
        let (mirror, origin, layers) = (Mock::start(), Mock::start(), noisy_layers(2));
        let image = Image::of(&layers);
        let name = origin.push("app:1", &image);
        mirror.push("app:1", &image);
        mirror.behave(move |request, _| match request.target.contains("manifests") {
            true => Reply::body("<html>Please log in</html>"),
            false if request.is_for(&layers[0]) => Reply::body(layers[1].blob.clone()),
            false => Reply::Honest,
        });
        node.restart_with(&format!("[registry.'{}']\nmirrors = ['http://{}']", origin.host, mirror.host)).await;
        assert_eq!(pull(node, &name).await.unwrap(), image.id);
    });
}

#[test]
fn a_slow_registry_leaves_room_for_others() {
    on_node(async |node| {
        let slow = Mock::start();
        let layers: Vec<_> = (0..32).map(|seed| Layer::noise(seed, 100)).collect();
        let names = [0, 16].map(|first| slow.push(&format!("app:{first}"), &Image::of(&layers[first..first + 16])));
        slow.behave(
            move |request, _| {
                if layers.iter().any(|layer| request.is_for(layer)) { Reply::Silence } else { Reply::Honest }
            },
        );
        let pulls = names.map(|name| tokio::spawn(pull_over(node.channel(), name, None)));
        until("the slow registry has its share", async || slow.requests().len() >= 4 + 16).await;
        node.pull("nginx").await;
        assert!(slow.requests().len() == 4 + 16 && !pulls.iter().any(|pull| pull.is_finished()));
    });
}
