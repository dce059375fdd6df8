//! Choosing SELinux labels. Each pod gets two categories that no other pod has.

use super::SecurityContext;
use crate::ensure;
use crate::error::Result;
use crate::linux::{random, selinux};
use crate::proto::v1::SeLinuxOption;
use crate::runtime::records;

/// The types of the container-selinux policy.
const PROCESS: &str = "system_u:system_r:container_t";
const FILE: &str = "system_u:object_r:container_file_t";
/// Types that ask for no confinement, which holds without SELinux too.
const UNCONFINED: [&str; 2] = ["spc_t", "unconfined_t"];

/// Both are empty on a machine without SELinux.
#[derive(Default, Debug, PartialEq, Eq)]
pub struct Labels {
    pub process: String,
    pub file: String,
}

impl Labels {
    pub fn for_pod(options: Option<&SeLinuxOption>, is_taken: impl Fn(&str) -> bool) -> Result<Self> {
        if !selinux::enabled() {
            return unenforced(options);
        }
        loop {
            let [low, high] = [random(), random()].map(|bytes| u16::from_ne_bytes(bytes) % 1024);
            let level = format!("s0:c{low},c{high}");
            let labels = Self { process: format!("{PROCESS}:{level}"), file: format!("{FILE}:{level}") };
            if low < high && !is_taken(&labels.file) {
                return labels.with(options);
            }
        }
    }

    pub fn for_container(pod: &records::Sandbox, context: Option<&SecurityContext>) -> Result<Self> {
        let is_privileged = context.is_some_and(|context| context.privileged);
        let options = context.and_then(|context| context.selinux_options.as_ref()).filter(|_| !is_privileged);
        if pod.selinux_file.is_empty() {
            return unenforced(options);
        }
        let labels = Self { process: pod.selinux_process.clone(), file: pod.selinux_file.clone() }.with(options)?;
        Ok(if is_privileged { Self { process: String::new(), ..labels } } else { labels })
    }

    /// Replaces the parts that are given. Files follow the user and the level only.
    fn with(self, options: Option<&SeLinuxOption>) -> Result<Self> {
        let Some(SeLinuxOption { user, role, r#type, level }) = options else { return Ok(self) };
        let is_word = |part: &&String| part.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
        let is_level = level.is_empty()
            || level.starts_with('s') && level.chars().all(|c| c.is_ascii_digit() || "sc:,.-".contains(c));
        ensure!(
            [user, role, r#type].iter().all(is_word) && is_level,
            Invalid,
            "the SELinux options are not parts of a label"
        );
        let replace = |label: &str, given: [&str; 4]| {
            label
                .splitn(4, ':')
                .zip(given)
                .map(|(old, new)| if new.is_empty() { old } else { new })
                .collect::<Vec<_>>()
                .join(":")
        };
        Ok(Self {
            process: replace(&self.process, [user, role, r#type, level]),
            file: replace(&self.file, [user, "", "", level]),
        })
    }
}

fn unenforced(options: Option<&SeLinuxOption>) -> Result<Labels> {
    let asks_nothing =
        |options: &SeLinuxOption| *options == SeLinuxOption::default() || UNCONFINED.contains(&options.r#type.as_str());
    ensure!(
        options.is_none_or(asks_nothing),
        Precondition,
        "the SELinux options cannot be enforced: this machine does not run SELinux"
    );
    Ok(Labels::default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_replace_parts_of_the_pods_labels() {
        let pod = || Labels { process: format!("{PROCESS}:s0:c1,c2"), file: format!("{FILE}:s0:c1,c2") };
        let options = SeLinuxOption { r#type: "web_t".into(), level: "s0:c7,c9".into(), ..Default::default() };
        let labels = pod().with(Some(&options)).unwrap();
        assert_eq!(labels.process, "system_u:system_r:web_t:s0:c7,c9");
        assert_eq!(labels.file, "system_u:object_r:container_file_t:s0:c7,c9");
        assert!(pod().with(Some(&SeLinuxOption { level: "s0\",upperdir=/".into(), ..Default::default() })).is_err());
    }
}
