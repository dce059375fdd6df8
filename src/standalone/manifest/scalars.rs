//! The scalar types that `schema.txt` names.

use std::ops::RangeInclusive;

use base64::prelude::*;
use serde_json::Value;

use super::names;
use crate::proto::v1;
use crate::quantity::Quantity;
use crate::standalone::object::Json;

/// A bridge has 1,023 ports.
const MAX_REPLICAS: i64 = 1000;
const INT: i64 = i32::MAX as i64;

/// Checks a scalar and brings it to its stored form.
pub fn conform(value: &mut Value, shape: &str) -> Result<(), String> {
    match shape {
        "any" => Ok(()),
        "bool" if value.is_boolean() => Ok(()),
        "bool" => Err(mismatch("true or false", value)),
        "int" => integer(value, -INT - 1..=INT),
        "long" => integer(value, i64::MIN..=i64::MAX),
        "count" => integer(value, 0..=INT),
        "positive" => integer(value, 1..=INT),
        "seconds" => integer(value, 0..=u32::MAX.into()),
        "replicas" => integer(value, 0..=MAX_REPLICAS),
        "mode" => integer(value, 0..=0o777).map_err(|problem| format!("{problem}; write a mode in octal, as in 0644")),
        "portOrName" if value.is_string() => text(value, "portName"),
        "port" | "portOrName" => integer(value, 1..=65535),
        "share" if value.text().strip_suffix('%').is_some_and(|percent| percent.parse::<u16>().is_ok()) => Ok(()),
        "share" => integer(value, 0..=INT).map_err(|_| "must be a whole number, or a percentage such as 25%".into()),
        "amount" => amount(value),
        _ => text(value, shape),
    }
}

/// Values are never quoted here: they may be secret.
pub fn mismatch(expected: &str, found: &Value) -> String {
    let (found, hint) = match found {
        Value::Null => ("nothing", ""),
        Value::Bool(_) => ("a boolean", if expected == "text" { "; put it in quotes" } else { "" }),
        Value::Number(_) => ("a number", if expected == "text" { "; put it in quotes" } else { "" }),
        Value::String(_) => {
            ("text", if matches!(expected, "a list" | "a map") { "" } else { "; write it without quotes" })
        }
        Value::Array(_) => ("a list", ""),
        Value::Object(_) => ("a map", if expected == "a list" { "; start each item with \"- \"" } else { "" }),
    };
    format!("expected {expected}, found {found}{hint}")
}

fn integer(value: &Value, range: RangeInclusive<i64>) -> Result<(), String> {
    match value.as_i64() {
        Some(number) if range.contains(&number) => Ok(()),
        _ if value.is_number() => {
            Err(format!("{value} is not a whole number from {} to {}", range.start(), range.end()))
        }
        _ => Err(mismatch("a whole number", value)),
    }
}

fn amount(value: &mut Value) -> Result<(), String> {
    let text = match &*value {
        Value::String(text) => text.trim().to_owned(),
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or_default().to_string(),
        Value::Number(number) => number.to_string(),
        other => return Err(mismatch("a quantity", other)),
    };
    let quantity = text.parse::<Quantity>().map_err(|problem| problem.to_string())?;
    *value = quantity.rounded().to_string().into();
    if quantity.millis() < 0 { Err(format!("{text} must not be negative")) } else { Ok(()) }
}

fn text(value: &mut Value, shape: &str) -> Result<(), String> {
    if value.is_null() {
        *value = "".into();
    }
    let Value::String(text) = value else { return Err(mismatch("text", value)) };
    let problem = match shape {
        "string" => None,
        "label" => names::label(text),
        "subdomain" => names::subdomain(text),
        "domain" => names::domain(text),
        "qualified" => names::qualified(text),
        "annotationKey" => names::qualified(&text.to_lowercase()),
        "labelValue" => names::label_value(text),
        "dataKey" => names::data_key(text),
        "portName" => names::port_name(text),
        "variable" => names::variable(text),
        "word" | "image" => names::word(text),
        "address" => names::address(text),
        "ipv4" => names::ipv4(text),
        "relativePath" => names::relative_path(text),
        "itemPath" => names::item_path(text),
        "hostPath" => names::host_path(text),
        "base64" => base64(text),
        "resource" => resource(text),
        "fieldPath" => field_path(text),
        "signal" => v1::Signal::from_str_name(text).is_none().then(|| format!("{text:?} is not a signal")),
        "capability" => capability(text),
        choices => one_of(text, choices),
    };
    problem.map_or(Ok(()), Err)
}

fn one_of(text: &str, choices: &str) -> Option<String> {
    let known = choices.split('|').any(|choice| choice == text);
    (!known).then(|| format!("unsupported value {text:?}; use {}", choices.replace('|', ", ")))
}

fn base64(text: &mut String) -> Option<String> {
    text.retain(|c| c != '\n' && c != '\r');
    BASE64_STANDARD
        .decode(&*text)
        .err()
        .map(|_| "not padded base64; plain text goes in stringData or a ConfigMap's data".into())
}

fn resource(name: &str) -> Option<String> {
    let known = ["cpu", "memory", "ephemeral-storage"];
    match names::nearest(name, known) {
        Some(nearest) if nearest == name => None,
        Some(nearest) => Some(format!("unknown resource; did you mean {nearest:?}?")),
        None => Some(format!("not supported: hull allocates only {}", known.join(", "))),
    }
}

fn field_path(path: &str) -> Option<String> {
    let keyed =
        ["metadata.labels['", "metadata.annotations['"].iter().any(|map| path.starts_with(map)) && path.ends_with("']");
    let plain = "metadata.name|metadata.namespace|metadata.uid|metadata.labels|metadata.annotations|spec.nodeName|\
                 spec.serviceAccountName|status.hostIP|status.hostIPs|status.podIP|status.podIPs";
    one_of(path, plain).filter(|_| !keyed)
}

/// A misspelt name in `drop` would leave the capability in place.
fn capability(name: &str) -> Option<String> {
    let known = name.eq_ignore_ascii_case("ALL") || caps::to_canonical(name).parse::<caps::Capability>().is_ok();
    (!known).then(|| format!("{name:?} is not a capability"))
}
