//! The last steps, which a start and an exec share: streams, rights, `execve`.

use std::convert::Infallible;
use std::ffi::{CString, OsStr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::sched::CloneFlags;
use oci_spec::runtime::{self, LinuxNamespace, LinuxNamespaceType, Process, Spec};
use rustix::fs::{Access, AtFlags, CWD, FileType, Mode, OFlags, Uid};
use rustix::process::{Resource, Rlimit};
use rustix::thread::CpuSet;

use super::{Helper, Stdio};
use crate::error::{Context, Result};
use crate::linux::confined::{Root, file_type};
use crate::linux::credentials::{self, Capabilities};
use crate::linux::mount::{Depth, Mount};
use crate::linux::seccomp::Filter;
use crate::linux::{apparmor, process, selinux, terminal, userns};
use crate::shim::protocol::{Extras, report};
use crate::{bail, error};

pub struct Workload<'a> {
    spec: &'a Spec,
    process: &'a Process,
    environment: Vec<Vec<u8>>,
    filter: Option<Filter>,
    stdio: &'a Stdio,
}

/// Runs in a container's first process just before its program. An exec has none.
type StartHooks<'a> = Option<&'a dyn Fn() -> Result<()>>;

impl<'a> Workload<'a> {
    pub fn new(spec: &'a Spec, extras: Extras, stdio: &'a Stdio) -> Result<Self> {
        let process = spec.process().as_ref().ok_or_else(|| error!(Invalid, "the spec has no process"))?;
        let filter =
            (!extras.seccomp.is_empty()).then_some(Filter { program: extras.seccomp, flags: extras.seccomp_flags });
        Ok(Self { spec, process, environment: extras.environment, filter, stdio })
    }

    pub fn directory(&self) -> &Path {
        self.process.cwd()
    }

    /// The steps that need the host's root user. Their effects pass to any later clone.
    pub fn prepare(&self, helper: &Helper) -> Result<()> {
        helper.set_oom_score(self.process.oom_score_adj().unwrap_or(0))?;
        credentials::leave_keyring().context(|| "make a session keyring")?;
        // The daemon may be pinned to reserved CPUs. The container's cpuset still applies.
        let mut every_cpu = CpuSet::new();
        (0..CpuSet::MAX_CPU).for_each(|cpu| every_cpu.set(cpu));
        rustix::thread::sched_setaffinity(None, &every_cpu).context(|| "reset the CPU affinity")?;
        for limit in self.process.rlimits().iter().flatten() {
            let value = Rlimit { current: Some(limit.soft()), maximum: Some(limit.hard()) };
            match limit.typ() {
                runtime::PosixRlimitType::RlimitNofile => rustix::process::setrlimit(Resource::Nofile, value),
                other => bail!(Invalid, "the limit {other} is not supported"),
            }
            .context(|| format!("limit open files to {}", limit.hard()))?;
        }
        // A process can reopen `/dev/stderr` only if it owns the pipe.
        let mappings = self.spec.linux().as_ref().and_then(|linux| linux.uid_mappings().as_deref()).unwrap_or_default();
        let owner = userns::host_id(mappings, self.process.user().uid()).map(Uid::from_raw);
        for pipe in self.stdio.descriptors() {
            rustix::fs::fchown(pipe, owner, None).context(|| "give the user its standard streams")?;
        }
        Ok(())
    }

    /// From inside the container's root. With `must_clone`, a pid namespace was joined, which only a
    /// new process enters.
    pub fn execute(&self, helper: &Helper, root: &Root, start_hooks: StartHooks, must_clone: bool) -> ! {
        // It cannot return, because the callers' descriptors are closed on the way.
        let Err(cause) = self.try_execute(helper, root, start_hooks, must_clone);
        helper.reporter.conclude(Err(cause));
        helper.child.exit(1)
    }

    fn try_execute(
        &self,
        helper: &Helper,
        root: &Root,
        start_hooks: StartHooks,
        must_clone: bool,
    ) -> Result<Infallible> {
        self.connect_streams(helper, root, start_hooks.is_some()).context(|| "connect the standard streams")?;
        self.take_labels(helper)?;
        // Resolved inside the root with no magic links, so it cannot be a leaked host folder (CVE-2024-21626).
        let enter = || Ok::<_, std::io::Error>(rustix::process::fchdir(root.resolve(self.directory())?)?);
        enter().context(|| format!("enter the working directory {}", self.directory().display()))?;
        let (arguments, environment) = (self.arguments()?, self.environment(start_hooks.is_none())?);
        helper.child.close_all_except(&[helper.reporter.0])?;
        process::reset_signals()?;
        rustix::process::umask(Mode::from(0o022));

        // As little as possible follows the seccomp filter, since a profile must allow all that does.
        self.start_session(self.stdio.tty && !must_clone)?;
        let program = self.drop_rights(&arguments[0])?;
        if must_clone {
            helper.hand_over(CloneFlags::empty())?;
            // Without a terminal, the helper's session serves if the profile refuses another.
            self.start_session(self.stdio.tty).or_else(|cause| if self.stdio.tty { Err(cause) } else { Ok(()) })?;
        }
        start_hooks.map(|run| run()).transpose()?;
        nix::unistd::execve(&program, &arguments, &environment).context(|| format!("execute {program:?}"))
    }

    fn start_session(&self, with_terminal: bool) -> Result<()> {
        rustix::process::setsid().context(|| "start a session")?;
        with_terminal
            .then(|| rustix::process::ioctl_tiocsctty(rustix::stdio::stdin()))
            .transpose()
            .context(|| "take the terminal")?;
        Ok(())
    }

    fn connect_streams(&self, helper: &Helper, root: &Root, is_console: bool) -> Result<()> {
        let proc = &helper.toolkit.proc;
        let fallback: Option<OwnedFd> = if self.stdio.tty {
            let (master, slave) = terminal::open(root, proc)?;
            rustix::fs::fchown(&slave, Some(Uid::from_raw(self.process.user().uid())), None)?;
            // Only our own `/dev` has a plain file there; a volume's may be the host's console.
            let is_ours = |console: &OwnedFd| file_type(console).is_ok_and(|kind| kind == FileType::RegularFile);
            if is_console && let Some(console) = root.resolve(Path::new("/dev/console")).ok().filter(is_ours) {
                Mount::bind(&slave, Depth::Top)?.attach(console)?;
            }
            helper.reporter.send(report::Body::Terminal(true), Some(master.as_fd()))?;
            Some(slave)
        } else if self.stdio.pipes.iter().any(Option::is_none) {
            // The container's own, because a descriptor of the host's would let it change that file's mode.
            Some(proc.reopen(terminal::null(root)?, OFlags::RDWR)?)
        } else {
            None
        };
        let [stdin, stdout, stderr] = self.stdio.pipes.each_ref().map(|pipe| pipe.as_ref().or(fallback.as_ref()));
        stdin.map(rustix::stdio::dup2_stdin).transpose()?;
        stdout.map(rustix::stdio::dup2_stdout).transpose()?;
        stderr.map(rustix::stdio::dup2_stderr).transpose()?;
        Ok(())
    }

    fn take_labels(&self, helper: &Helper) -> Result<()> {
        let proc = &helper.toolkit.proc;
        self.process.apparmor_profile().as_ref().map(|profile| apparmor::enter_on_exec(proc, profile)).transpose()?;
        self.process.selinux_label().as_ref().map(|label| selinux::enter_on_exec(proc, label)).transpose()?;
        Ok(())
    }

    /// Takes the workload's identity, filter and capabilities. Returns its program, looked up as its user.
    fn drop_rights(&self, command: &CString) -> Result<CString> {
        let (user, capabilities) = (self.process.user(), self.capabilities()?);
        capabilities.bound().context(|| "shrink the capability bounding set")?;
        let groups = user.additional_gids().as_deref().unwrap_or_default();
        credentials::become_user(user.uid(), user.gid(), groups).context(|| format!("become user {}", user.uid()))?;
        let program = self.find_program(command)?;

        let load_filter = || self.filter.as_ref().map(Filter::load).transpose().context(|| "load the seccomp filter");
        let set_capabilities = || capabilities.apply().context(|| "set the capabilities");
        if self.process.no_new_privileges() == Some(true) {
            rustix::thread::set_no_new_privs(true).context(|| "set no_new_privs")?;
            set_capabilities()?;
            load_filter()?;
        } else {
            // Without `no_new_privs`, loading a filter takes CAP_SYS_ADMIN.
            load_filter()?;
            set_capabilities()?;
        }
        Ok(program)
    }

    fn capabilities(&self) -> Result<Capabilities> {
        let Some(sets) = self.process.capabilities() else { return Ok(Capabilities::default()) };
        let mask = |set: &Option<runtime::Capabilities>| -> Result<u64> {
            let bit = |capability: &runtime::Capability| format!("CAP_{capability}").parse::<caps::Capability>();
            set.iter().flatten().try_fold(0, |mask, capability| Ok(mask | bit(capability)?.bitmask()))
        };
        Ok(Capabilities {
            bounding: mask(sets.bounding())?,
            permitted: mask(sets.permitted())?,
            ambient: mask(sets.ambient())?,
        })
    }

    fn arguments(&self) -> Result<Vec<CString>> {
        let arguments = self.process.args().as_deref().filter(|arguments| !arguments.is_empty());
        let arguments = arguments.ok_or_else(|| error!(Invalid, "no command was given"))?;
        let convert = |argument: &String| {
            CString::new(argument.as_str()).map_err(|_| error!(Invalid, "an argument holds a NUL byte"))
        };
        arguments.iter().map(convert).collect()
    }

    fn environment(&self, is_exec: bool) -> Result<Vec<CString>> {
        let needs_term = is_exec && self.stdio.tty && self.variable(b"TERM=").is_none();
        let variables = self.environment.iter().map(Vec::as_slice).chain(needs_term.then_some(&b"TERM=xterm"[..]));
        variables
            .map(|variable| CString::new(variable).map_err(|_| error!(Invalid, "a variable holds a NUL byte")))
            .collect()
    }

    fn variable(&self, prefix: &[u8]) -> Option<&[u8]> {
        self.environment.iter().find_map(|variable| variable.strip_prefix(prefix))
    }

    fn find_program(&self, command: &CString) -> Result<CString> {
        if command.as_bytes().contains(&b'/') {
            return Ok(command.clone());
        }
        // `access` judges by the real user, without the capabilities that we still hold for others than root.
        let is_program = |path: &PathBuf| {
            path.is_file() && rustix::fs::accessat(CWD, path, Access::EXEC_OK, AtFlags::empty()).is_ok()
        };
        let folders = std::env::split_paths(OsStr::from_bytes(self.variable(b"PATH=").unwrap_or_default()));
        match folders.map(|folder| folder.join(OsStr::from_bytes(command.as_bytes()))).find(is_program) {
            Some(path) => Ok(CString::new(path.as_os_str().as_bytes())?),
            None => bail!(NotFound, "execute {command:?}: executable file not found in $PATH"),
        }
    }
}

pub fn namespaces(spec: &Spec) -> impl Iterator<Item = &LinuxNamespace> {
    spec.linux().iter().flat_map(|linux| linux.namespaces().iter().flatten())
}

pub fn namespace_flag(namespace: &LinuxNamespace) -> CloneFlags {
    match namespace.typ() {
        LinuxNamespaceType::Mount => CloneFlags::CLONE_NEWNS,
        LinuxNamespaceType::Cgroup => CloneFlags::CLONE_NEWCGROUP,
        LinuxNamespaceType::Uts => CloneFlags::CLONE_NEWUTS,
        LinuxNamespaceType::Ipc => CloneFlags::CLONE_NEWIPC,
        LinuxNamespaceType::User => CloneFlags::CLONE_NEWUSER,
        LinuxNamespaceType::Pid => CloneFlags::CLONE_NEWPID,
        LinuxNamespaceType::Network => CloneFlags::CLONE_NEWNET,
        LinuxNamespaceType::Time => CloneFlags::empty(),
    }
}
