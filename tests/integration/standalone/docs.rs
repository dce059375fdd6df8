//! The commands in the README and the tutorial work, in their order, and print what the pages show.
//!
//! | Block | Is |
//! |---|---|
//! | `yaml` | Saved under the name in its first line |
//! | `sh` | Commands that must succeed |
//! | `console` | The same behind `$`, each followed by lines that it must print, in any order |

use crate::standalone::*;

/// Other tests and CI's own steps run these.
const BUILDING: [&str; 3] = ["make ", "cargo ", "apt "];

struct Step {
    command: String,
    shown: Vec<String>,
}

fn steps(page: &str) -> Vec<Step> {
    let mut steps = Vec::<Step>::new();
    let step = |command: &str| Step { command: command.trim_start_matches("sudo ").into(), shown: Vec::new() };
    for block in fs::read_to_string(repository().join(page)).unwrap().split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", body) => steps.extend(body.lines().map(step)),
            ("console", body) => body.lines().for_each(|line| match line.strip_prefix("$ ") {
                Some(command) => steps.push(step(command)),
                None => steps.last_mut().unwrap().shown.push(line.into()),
            }),
            ("yaml", body) => {
                let name = body.lines().next().unwrap().strip_prefix("# ").expect("a file's first line names it");
                steps.push(step(&format!("cat > {name} <<'END'\n{body}END")));
            }
            (language, _) => panic!("{page} has a block of {language:?}, which this test cannot check"),
        }
    }
    steps.retain(|step| !BUILDING.iter().any(|program| step.command.starts_with(program)));
    steps
}

/// A line's words, without what differs between runs: a pod's generated name and its age.
fn lasting(line: &str) -> Vec<&str> {
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        [name, ready, "Running", restarts, _age] => vec![name.split('-').next().unwrap(), ready, restarts],
        ref words => words.to_vec(),
    }
}

impl Step {
    fn is_shown_by(&self, output: &str) -> bool {
        let count =
            |lines: &mut dyn Iterator<Item = &str>, line| lines.filter(|other| lasting(other) == lasting(line)).count();
        self.shown
            .iter()
            .all(|line| count(&mut output.lines(), line) >= count(&mut self.shown.iter().map(String::as_str), line))
    }

    /// A reader takes longer to type one of these than a pod takes to get there, so they may be tried again.
    fn only_looks(&self) -> bool {
        self.command.starts_with("curl ") || self.command.starts_with("hull get ")
    }

    async fn carry_out(&self, node: &Node) {
        println!("$ {}", self.command);
        if self.command.starts_with("hull serve") {
            until("the daemon of `hull run` leaves", async || !fs::exists(Node::SOCKET).unwrap()).await;
            return node.start_daemon().await;
        }
        let script = file(node, "step", &self.command);
        let start = || {
            Background::start(
                node,
                &format!("env -C {0} PATH={0}/bin:$PATH bash -c \"$(<{script})\"", node.scratch.display()),
            )
        };
        if self.command.ends_with("# until Ctrl-C") {
            let mut running = start();
            until(&self.command, async || {
                running.child.try_wait().unwrap().is_some() || self.is_shown_by(&running.output())
            })
            .await;
            return assert!(running.child.try_wait().unwrap().is_none(), "{}", running.output());
        }
        let expected_code = i32::from(self.shown.iter().any(|line| line.starts_with("error: ")));
        until(&self.command, async || {
            let mut running = start();
            let is_right = running.code().await == expected_code && self.is_shown_by(&running.output());
            println!("{}", running.output());
            assert!(is_right || self.only_looks(), "the page shows {:#?}", self.shown);
            is_right
        })
        .await;
    }
}

async fn follow(node: &Node, page: &str, at_least: usize) {
    sh(&format!(
        "cd {}; mkdir bin; ln -s {HULL} bin/hull; cp -r {}/examples .",
        node.scratch.display(),
        repository().display()
    ));
    node.kill_daemon();
    let steps = steps(page);
    assert!(steps.len() >= at_least, "{page} has only {} steps", steps.len());
    for step in steps {
        step.carry_out(node).await;
    }
    node.restart().await;
}

#[test]
fn the_readme() {
    standalone(async |node| follow(node, "README.md", 2).await);
}

#[test]
fn the_tutorial() {
    standalone(async |node| follow(node, "docs/tutorial.md", 25).await);
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let listed = sh(&format!("cd {}; ls -d $PWD/{{,docs/,lab/}}*.md", repository().display()));
    let anchor = |heading: &str| {
        heading
            .trim_start_matches('#')
            .trim()
            .to_lowercase()
            .replace(' ', "-")
            .replace(|c: char| !c.is_alphanumeric() && c != '-', "")
    };
    for page in listed.lines().map(PathBuf::from) {
        for rest in fs::read_to_string(&page).unwrap().split("](").skip(1).filter(|rest| !rest.starts_with("http")) {
            let link = rest.split(')').next().unwrap();
            let (path, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if path.is_empty() { page.clone() } else { page.parent().unwrap().join(path) };
            let text = fs::read_to_string(target).unwrap_or_else(|cause| panic!("{page:?}: {link}: {cause}"));
            assert!(
                heading.is_empty() || text.lines().any(|line| line.starts_with('#') && anchor(line) == heading),
                "{page:?}: {link}"
            );
        }
    }
}
