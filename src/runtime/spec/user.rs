//! Who a container runs as, by the account files in its own root.

use std::path::Path;

use super::{Request, SecurityContext};
use crate::error::{Context, Result};
use crate::linux::confined::Root;
use crate::linux::files::if_present;
use crate::proto::v1::SupplementalGroupsPolicy;
use crate::{ensure, error};

const MAX_ACCOUNT_FILE: u64 = 10 << 20;
/// Kubernetes' bound. Larger ids turn negative, and so into root, in programs that store them signed.
const MAX_ID: i64 = i32::MAX as i64;

pub struct User {
    pub uid: u32,
    pub gid: u32,
    /// The primary group first, so that a setgid program cannot shed it (CVE-2022-36109); then ascending.
    pub groups: Vec<u32>,
    pub home: String,
}

/// The lines of `/etc/passwd` or `/etc/group`. In both, the name is the first field and the id the third.
struct Accounts(String);

impl Accounts {
    fn read(root: &Root, path: &str) -> Result<Self> {
        let content =
            if_present(root.read(Path::new(path), MAX_ACCOUNT_FILE)).context(|| format!("read the image's {path}"))?;
        Ok(Self(String::from_utf8_lossy(&content.unwrap_or_default()).into_owned()))
    }

    fn entries(&self) -> impl Iterator<Item = Vec<&str>> {
        let lines = self.0.lines().map(str::trim).filter(|line| !line.starts_with('#'));
        lines.map(|line| line.split(':').collect::<Vec<_>>()).filter(|fields| fields.len() >= 3)
    }

    /// The id that a number or a name stands for, and its entry. A number needs no entry.
    fn look_up(&self, kind: &str, wanted: &str) -> Result<(u32, Vec<&str>)> {
        if is_number(wanted) {
            let id = parse_id(wanted)?;
            return Ok((id, self.entries().find(|fields| fields[2].parse() == Ok(id)).unwrap_or_default()));
        }
        let entry = self.entries().find(|fields| fields[0] == wanted);
        let entry = entry.ok_or_else(|| error!(Invalid, "the image has no {kind} {wanted:?}"))?;
        Ok((parse_id(entry[2])?, entry))
    }
}

fn is_number(text: &str) -> bool {
    let digits = text.strip_prefix(['-', '+']).unwrap_or(text);
    !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit())
}

fn parse_id(text: &str) -> Result<u32> {
    let id = text.parse::<i64>().ok().filter(|id| (0..=MAX_ID).contains(id));
    id.map(|id| id as u32).ok_or_else(|| error!(Invalid, "{text:?} is not a user or group id from 0 to {MAX_ID}"))
}

pub fn resolve(request: &Request, context: &SecurityContext, of_devices: &[u32]) -> Result<User> {
    let (user, group) = choose(request, context)?;
    let (users, groups) = (Accounts::read(request.root, "/etc/passwd")?, Accounts::read(request.root, "/etc/group")?);
    let (uid, account) = users.look_up("user", &user)?;
    let gid = match group {
        Some(group) => groups.look_up("group", &group)?.0,
        None => account.get(3).map_or(Ok(0), |gid| parse_id(gid))?,
    };

    let mut others =
        context.supplemental_groups.iter().map(|id| parse_id(&id.to_string())).collect::<Result<Vec<_>>>()?;
    others.extend(of_devices.iter().filter(|gid| **gid != 0));
    if let (SupplementalGroupsPolicy::Merge, Some(name)) =
        (SupplementalGroupsPolicy::try_from(context.supplemental_groups_policy)?, account.first())
    {
        let lists_user =
            |fields: &Vec<&str>| fields.get(3).is_some_and(|members| members.split(',').any(|member| member == *name));
        others.extend(groups.entries().filter(lists_user).filter_map(|fields| parse_id(fields[2]).ok()));
    }
    others.retain(|other| *other != gid);
    others.sort_unstable();
    others.dedup();
    let home = account.get(5).filter(|home| !home.is_empty() && !home.contains('\0')).unwrap_or(&"/");
    Ok(User { uid, gid, groups: [vec![gid], others].concat(), home: home.to_string() })
}

/// The user and group as text: the request's, else the image's `USER`, else root.
fn choose(request: &Request, context: &SecurityContext) -> Result<(String, Option<String>)> {
    let group = context.run_as_group.map(|group| group.value.to_string());
    if let Some(user) =
        super::non_empty(&context.run_as_username).or(context.run_as_user.map(|user| user.value.to_string()))
    {
        return Ok((user, group));
    }
    ensure!(group.is_none(), Invalid, "run_as_group needs run_as_user or run_as_username");
    let of_image = request.image.and_then(|image| image.user().as_deref()).unwrap_or_default();
    let (user, group) = of_image.split_once(':').unwrap_or((of_image, ""));
    Ok((super::non_empty(user).unwrap_or_else(|| "0".into()), super::non_empty(group)))
}
