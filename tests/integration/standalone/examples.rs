//! Every example does what its first lines say.

use crate::standalone::*;

#[test]
fn each_example_prints_what_it_promises() {
    standalone(async |node| {
        let examples: Vec<_> =
            fs::read_dir(repository().join("examples")).unwrap().map(|entry| entry.unwrap().path()).collect();
        assert!(examples.len() >= 15);
        for path in examples.iter().filter(|path| path.extension().is_some_and(|end| end == "yaml")) {
            let text = fs::read_to_string(path).unwrap();
            let said = |prefix: &'static str| text.lines().filter_map(move |line| line.strip_prefix(prefix));
            assert!(said("# Prints: ").count() > 0, "{path:?} promises nothing");
            let mut run = Background::hull(node, &format!("run {}", path.display()));
            for line in said("# Prints: ") {
                run.says(line).await;
            }
            let is_endless = said("# Runs until Ctrl-C").count() > 0;
            if is_endless {
                run.interrupt();
            }
            let expected =
                said("# Exits: ").next().map_or(if is_endless { 130 } else { 0 }, |code| code.parse().unwrap());
            assert_eq!(run.code().await, expected, "{path:?}: {}", run.output());
            assert_eq!(hull("get all,cm,secret -o name"), "", "{path:?}");
        }
    });
}

#[test]
fn an_application_finds_its_parts_and_keeps_its_data_through_any_restart() {
    standalone(async |node| {
        let file = repository().join("examples/visits.yaml").display().to_string();
        let visit = async || {
            ["deploy/front", "deploy/counter", "sts/redis"].into_iter().for_each(rolled_out);
            eventually("a visit is counted", async || fetch("http://127.0.0.1:8088").filter(|page| page != "visit"))
                .await
        };
        hull(&format!("apply -f {file}"));
        assert_eq!((visit().await, visit().await), ("visit 1".into(), "visit 2".into()));
        hull("delete pods --all");
        assert_eq!(visit().await, "visit 3");
        reboot(node).await;
        assert_eq!(visit().await, "visit 4");
        hull(&format!("delete --cascade=foreground -f {file}"));
        hull(&format!("apply -f {file}"));
        assert_eq!(visit().await, "visit 5");
    });
}
