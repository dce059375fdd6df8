//! Label and field selectors, from command lines and from manifests.

use serde_json::Value;

use super::kinds::Kind;
use super::manifest::names;
use super::object::Json;
use crate::error::Result;
use crate::{bail, ensure};

#[derive(Clone, Debug, PartialEq)]
enum Test {
    In(Vec<String>),
    NotIn(Vec<String>),
    Exists,
    Absent,
    Above(i64),
    Below(i64),
}

/// Requirements that must all hold. With none, it selects everything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selector(Vec<(String, Test)>);

impl Selector {
    /// Reads `app=web,tier in (a,b),!canary`.
    pub fn parse(text: &str) -> Result<Self> {
        let mut in_set = false;
        let terms = text.split(|c| {
            in_set = c == '(' || (in_set && c != ')');
            c == ',' && !in_set
        });
        let mut requirements = Vec::new();
        for term in terms.filter(|_| !text.trim().is_empty()) {
            let Some(requirement) = parse_term(term.trim()) else {
                bail!(Invalid, "unable to parse requirement {:?} of selector {text:?}", term.trim())
            };
            requirements.push(requirement);
        }
        Ok(Self(requirements))
    }

    /// Reads a selector of labels, whose keys and values have a fixed form.
    pub fn parse_labels(text: &str) -> Result<Self> {
        let selector = Self::parse(text)?;
        for (key, test) in &selector.0 {
            let values = if let Test::In(values) | Test::NotIn(values) = test { values.as_slice() } else { &[] };
            if let Some(problem) =
                names::qualified(key).or_else(|| values.iter().find_map(|value| names::label_value(value)))
            {
                bail!(Invalid, "unable to parse selector {text:?}: {problem}");
            }
        }
        Ok(selector)
    }

    /// Reads a selector of the fields that Kubernetes lets one select by.
    pub fn parse_fields(text: &str, kind: Kind) -> Result<Self> {
        let own = match kind {
            Kind::Pod => {
                "spec.nodeName spec.restartPolicy spec.serviceAccountName spec.hostNetwork status.phase status.podIP"
            }
            Kind::Event => {
                "involvedObject.kind involvedObject.name involvedObject.namespace involvedObject.uid reason type"
            }
            Kind::Secret => "type",
            Kind::Service => "spec.clusterIP spec.type",
            Kind::Namespace => "status.phase",
            Kind::ReplicaSet => "status.replicas",
            _ => "",
        };
        let selector = Self::parse(text)?;
        for (field, test) in &selector.0 {
            let known = own.split(' ').chain(["metadata.name", "metadata.namespace"]).any(|name| name == field);
            ensure!(known, Invalid, "field label not supported: {field}");
            ensure!(matches!(test, Test::In(_) | Test::NotIn(_)), Invalid, "field selector {text:?} needs = or !=");
        }
        Ok(selector)
    }

    /// From a plain map of labels, as a Service has.
    pub fn from_labels(labels: &Value) -> Self {
        Self(labels.entries().iter().map(|(key, value)| (key.clone(), Test::In(vec![value.text().into()]))).collect())
    }

    /// From `matchLabels` and `matchExpressions`.
    pub fn from_spec(spec: &Value) -> Self {
        let mut selector = Self::from_labels(&spec["matchLabels"]);
        selector.0.extend(spec["matchExpressions"].items().iter().map(|expression| {
            let test = match expression["operator"].text() {
                "In" => Test::In(expression["values"].texts()),
                "NotIn" => Test::NotIn(expression["values"].texts()),
                "Exists" => Test::Exists,
                _ => Test::Absent,
            };
            (expression["key"].text().to_owned(), test)
        }));
        selector
    }

    /// The selector of a workload or a Service.
    pub fn of(object: &Value) -> Self {
        let spec = &object["spec"]["selector"];
        if object["kind"] == "Service" { Self::from_labels(spec) } else { Self::from_spec(spec) }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, labels: &Value) -> bool {
        self.0.iter().all(|(key, test)| test.passes(labels[key].as_str()))
    }

    pub fn matches_fields(&self, object: &Value) -> bool {
        self.0.iter().all(|(path, test)| match object.at(path) {
            Value::Null if path == "spec.hostNetwork" => test.passes(Some("false")),
            value => test.passes(Some(&value.plain())),
        })
    }
}

impl Test {
    fn passes(&self, value: Option<&str>) -> bool {
        let listed = |values: &[String]| value.is_some_and(|value| values.iter().any(|listed| listed == value));
        let number = || value.and_then(|value| value.parse::<i64>().ok());
        match self {
            Self::In(values) => listed(values),
            Self::NotIn(values) => !listed(values),
            Self::Exists => value.is_some(),
            Self::Absent => value.is_none(),
            Self::Above(bound) => number().is_some_and(|number| number > *bound),
            Self::Below(bound) => number().is_some_and(|number| number < *bound),
        }
    }
}

fn parse_term(term: &str) -> Option<(String, Test)> {
    if let Some(key) = term.strip_prefix('!') {
        return Some((key.trim().into(), Test::Absent));
    }
    let (key, rest) = term.split_at(term.find([' ', '=', '!', '<', '>']).unwrap_or(term.len()));
    let operators = ["==", "=", "!=", "in", "notin", ">", "<", ""];
    let (operator, operand) =
        operators.into_iter().find_map(|name| Some((name, rest.trim().strip_prefix(name)?.trim())))?;
    let set =
        || Some(operand.strip_prefix('(')?.strip_suffix(')')?.split(',').map(|value| value.trim().into()).collect());
    let test = match operator {
        "==" | "=" => Test::In(vec![operand.into()]),
        "!=" => Test::NotIn(vec![operand.into()]),
        "in" => Test::In(set()?),
        "notin" => Test::NotIn(set()?),
        ">" => Test::Above(operand.parse().ok()?),
        "<" => Test::Below(operand.parse().ok()?),
        _ => operand.is_empty().then_some(Test::Exists)?,
    };
    (!key.is_empty()).then(|| (key.into(), test))
}

/// The form that [`Selector::parse`] reads.
impl std::fmt::Display for Selector {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let terms = self.0.iter().map(|(key, test)| match test {
            Test::In(values) if values.len() == 1 => format!("{key}={}", values[0]),
            Test::In(values) => format!("{key} in ({})", values.join(",")),
            Test::NotIn(values) => format!("{key} notin ({})", values.join(",")),
            Test::Exists => key.clone(),
            Test::Absent => format!("!{key}"),
            Test::Above(bound) => format!("{key}>{bound}"),
            Test::Below(bound) => format!("{key}<{bound}"),
        });
        formatter.write_str(&terms.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_requirement_and_its_opposite_never_agree(key in "[ab]", value in "[xy]?", labels in prop::collection::btree_map("[ab]", "[xy]?", 0..3)) {
        let holds = |text: String| Selector::parse_labels(&text).unwrap().matches(&serde_json::json!(labels));
        prop_assert_eq!(holds(format!("{key} = {value}")), labels.get(&key) == Some(&value));
        prop_assert_ne!(holds(format!("{key}=={value}")), holds(format!("{key}!={value}")));
        prop_assert_ne!(holds(format!("{key} in ({value}, z)")), holds(format!("{key} notin (z,{value})")));
        prop_assert_ne!(holds(format!("!{key}")), holds(key));
    }

    }
}
