//! Image references, selectors and quantities: what is accepted prints as something that means the same.

use hull::image::Reference;
use hull::quantity::Quantity;
use hull::standalone::selector::Selector;

/// Its parts also keep their places in a URL.
pub fn reference(input: &[u8]) {
    let Ok(name) = String::from_utf8_lossy(input).parse::<Reference>() else { return };
    let printed = name.to_string();
    assert_eq!(printed.parse::<Reference>().unwrap(), name);
    let url = reqwest::Url::parse(&format!("https://{printed}")).unwrap_or_else(|cause| panic!("{printed}: {cause}"));
    assert_eq!((url.path(), url.username(), url.query()), (&printed[name.host().len()..], "", None));
}

pub fn selector(input: &[u8]) {
    let Ok(selector) = Selector::parse_labels(&String::from_utf8_lossy(input)) else { return };
    let (again, labels) = (Selector::parse_labels(&selector.to_string()).unwrap(), serde_json::json!({"a": "1"}));
    assert_eq!((again.matches(&labels), &again), (selector.matches(&labels), &selector));
}

pub fn quantity(input: &[u8]) {
    let Ok(quantity) = String::from_utf8_lossy(input).parse::<Quantity>() else { return };
    for value in [quantity, quantity.rounded()] {
        let again: Quantity = value.to_string().parse().unwrap();
        assert_eq!(
            (again.units(), again.millis(), again.is_whole()),
            (value.units(), value.millis(), value.is_whole())
        );
    }
}
