//! Pods that follow the files of a folder.

use crate::standalone::*;

const FOLDER: &str = "/etc/hull/manifests";

fn write(name: &str, version: &str) {
    fs::create_dir_all(FOLDER).unwrap();
    fs::write(format!("{FOLDER}/{name}"), pod("web", "", IDLE, &format!("env: [{{name: V, value: {version}}}]")))
        .unwrap();
}

async fn runs(version: &str) -> String {
    until(&format!("{version} runs"), async || attempt("exec web-testnode -- sh -c 'echo $V'", "").1 == version).await;
    get("pod/web-testnode").uid().into()
}

#[test]
fn a_pod_starts_changes_and_stops_with_its_file() {
    standalone(async |node| {
        write("web.yaml", "one");
        runs("one").await;
        write("web.yaml", "two");
        let uid = runs("two").await;
        node.restart().await;
        fs::write(format!("{FOLDER}/web.yaml"), "kind: [").unwrap();
        until("the mistake is reported", async || hull("describe pod web-testnode").contains("syntax error")).await;
        assert_eq!(runs("two").await, uid);
        write("web.yaml", "two");
        hull("delete pod web-testnode");
        assert_ne!(runs("two").await, uid);
        node.kill_daemon();
        sh(&format!("rm -r {FOLDER}"));
        node.start_daemon().await;
        until("it stops", async || list("pods").is_empty()).await;
    });
}

#[test]
fn a_backup_copy_is_reported_and_never_wins() {
    standalone(async |node| {
        write("web.yaml", "fresh");
        let uid = runs("fresh").await;
        ["a-copy.yaml", "web.yaml.bak", ".web.yaml"].into_iter().for_each(|name| write(name, "stale"));
        until("the clash is reported", async || hull("get events").contains("is defined more than once")).await;
        for name in ["a-copy.yaml", "web.yaml.bak"] {
            until(&format!("{name} is logged"), async || node.daemon_log().contains(name)).await;
        }
        assert_eq!(runs("fresh").await, uid);
        fs::remove_file(format!("{FOLDER}/a-copy.yaml")).unwrap();
        fs::remove_file(format!("{FOLDER}/web.yaml")).unwrap();
        until("it stops", async || list("pods").is_empty()).await;
    });
}
