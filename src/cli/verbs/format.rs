//! Objects in the format that `-o` asks for.

use std::str::FromStr;

use serde::Serialize;
use serde_json::ser::{PrettyFormatter, Serializer};
use serde_json::{Value, json};

use super::jsonpath::Template;
use crate::cli::print::{Table, out};
use crate::error::{Error, Result};
use crate::standalone::columns::or_none;
use crate::standalone::kinds::Kind;
use crate::standalone::object::Json;
use crate::{bail, error};

/// As in `deployment.apps/web`.
pub fn reference(object: &Value) -> String {
    format!("{}/{}", Kind::of(object).singular(), object.name())
}

#[derive(Clone)]
pub enum Format {
    Wide,
    Json,
    Yaml,
    Name,
    JsonPath(Template),
    Columns(Vec<(String, Template)>),
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let column = |spec: &str| {
            let (heading, path) =
                spec.split_once(':').ok_or_else(|| error!(Invalid, "write a column as HEADING:PATH"))?;
            Ok((heading.to_owned(), Template::of_path(path)?))
        };
        Ok(match text.split_once('=').unwrap_or((text, "")) {
            ("wide", _) => Self::Wide,
            ("json", _) => Self::Json,
            ("yaml", _) => Self::Yaml,
            ("name", _) => Self::Name,
            ("jsonpath", template) if !template.is_empty() => Self::JsonPath(Template::parse(template)?),
            ("custom-columns", columns) => Self::Columns(columns.split(',').map(column).collect::<Result<_>>()?),
            _ => bail!(Invalid, "use wide, json, yaml, name, jsonpath=TEMPLATE or custom-columns=HEADING:PATH,…"),
        })
    }
}

impl Format {
    pub fn argument(text: &str) -> Result<Self, String> {
        text.parse().map_err(|cause: Error| cause.to_string())
    }

    /// With `as_list`, even one object or none is wrapped in a List.
    pub fn print(&self, objects: Vec<Value>, as_list: bool, with_headings: bool) -> Result<()> {
        let whole = |mut objects: Vec<Value>| match objects.len() {
            1 if !as_list => objects.remove(0),
            _ => json!({"apiVersion": "v1", "kind": "List", "metadata": {"resourceVersion": ""}, "items": objects}),
        };
        match self {
            Self::Json => {
                let mut text = Vec::new();
                whole(objects)
                    .serialize(&mut Serializer::with_formatter(&mut text, PrettyFormatter::with_indent(b"    ")))?;
                text.push(b'\n');
                out(text)
            }
            Self::Yaml => out(yaml(&whole(objects))?),
            Self::JsonPath(template) => out(template.render(&whole(objects))),
            Self::Name | Self::Wide => out(objects.iter().map(|object| reference(object) + "\n").collect::<String>()),
            Self::Columns(columns) => {
                let cell = |path: &Template, object| {
                    or_none(path.values(object).iter().map(|value| value.plain()).collect::<Vec<_>>().join(","))
                };
                let rows = objects.iter().map(|object| columns.iter().map(|(_, path)| cell(path, object)).collect());
                let headings = with_headings.then(|| columns.iter().map(|(heading, _)| heading.clone()).collect());
                out(Table::default().render(headings.into_iter().chain(rows)))
            }
        }
    }
}

pub fn yaml(value: &Value) -> Result<String> {
    let options =
        serde_saphyr::ser_options! { compact_list_indent: true, folded_wrap_chars: 1 << 24, min_fold_chars: 1 << 24 };
    Ok(serde_saphyr::to_string_with_options(value, options)?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::proto::hull::control::v1::File;
    use crate::standalone::manifest::{self, Report};

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn printed_yaml_reads_back_the_same(text in "(?s).{0,12}|[-+0-9_.exob:]{1,6}|[a \n\t\r#:\"'-]{1,8}|[yYnN~]|on|off|null|<<") {
            let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a", "namespace": "b"}, "data": {"k": text, "1.10": "", "on": ""}, "list": [text]});
            let file = File { name: "printed".into(), content: yaml(&object).unwrap().into() };
            prop_assert_eq!(&manifest::read(&[file], None, &mut Report::default()).unwrap()[0].object, &object);
        }
    }
}
