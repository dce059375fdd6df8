//! A container's capabilities.

use std::collections::HashSet;
use std::sync::LazyLock;

use caps::Capability::{self, *};
use oci_spec::runtime as oci;

use super::SecurityContext;
use crate::error;
use crate::error::Result;

const DEFAULT: [Capability; 14] = [
    CAP_AUDIT_WRITE,
    CAP_CHOWN,
    CAP_DAC_OVERRIDE,
    CAP_FOWNER,
    CAP_FSETID,
    CAP_KILL,
    CAP_MKNOD,
    CAP_NET_BIND_SERVICE,
    CAP_NET_RAW,
    CAP_SETFCAP,
    CAP_SETGID,
    CAP_SETPCAP,
    CAP_SETUID,
    CAP_SYS_CHROOT,
];

/// hull cannot grant what it does not have.
static HELD: LazyLock<HashSet<Capability>> =
    LazyLock::new(|| caps::read(None, caps::CapSet::Permitted).unwrap_or_default());

pub struct Capabilities {
    pub granted: HashSet<Capability>,
    ambient: HashSet<Capability>,
}

/// In order: add ALL, drop ALL, the adds, the drops.
pub fn resolve(context: &SecurityContext) -> Result<Capabilities> {
    let asked = context.capabilities.clone().unwrap_or_default();
    let has_all = |names: &[String]| names.iter().any(|name| name.eq_ignore_ascii_case("ALL"));
    let (ambient, dropped) = (named(&asked.add_ambient_capabilities)?, named(&asked.drop_capabilities)?);
    let base = match (has_all(&asked.add_capabilities), has_all(&asked.drop_capabilities)) {
        (_, true) => HashSet::new(),
        (true, false) => HELD.clone(),
        (false, false) => DEFAULT.into(),
    };
    let wanted = &(&(&base | &named(&asked.add_capabilities)?) | &ambient) - &dropped;
    let granted = if context.privileged { HELD.clone() } else { &wanted & &HELD };
    Ok(Capabilities { ambient: &ambient & &granted, granted })
}

fn named(names: &[String]) -> Result<HashSet<Capability>> {
    let parse =
        |name: &String| caps::to_canonical(name).parse().map_err(|_| error!(Invalid, "{name:?} is not a capability"));
    names.iter().filter(|name| !name.eq_ignore_ascii_case("ALL")).map(parse).collect()
}

impl Capabilities {
    pub fn to_oci(&self) -> Result<oci::LinuxCapabilities> {
        let convert = |set: &HashSet<Capability>| -> Result<Option<oci::Capabilities>> {
            Ok(Some(
                set.iter()
                    .map(|capability| capability.to_string().trim_start_matches("CAP_").parse())
                    .collect::<Result<_, _>>()?,
            ))
        };
        let (granted, ambient) = (convert(&self.granted)?, convert(&self.ambient)?);
        let mut sets = oci::LinuxCapabilities::default();
        sets.set_bounding(granted.clone()).set_permitted(granted.clone()).set_effective(granted);
        sets.set_inheritable(ambient.clone()).set_ambient(ambient);
        Ok(sets)
    }
}
