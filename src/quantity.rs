//! Kubernetes quantities, such as `500m`, `1.5Gi` and `1e3`.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};
use crate::{ensure, error};

const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
const BINARY: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const NANOS: i128 = 1_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Notation {
    Decimal,
    Binary,
    Exponent,
}

/// An exact amount, printed in the notation that it was written in.
#[derive(Clone, Copy, Debug)]
pub struct Quantity {
    nanos: i128,
    notation: Notation,
}

impl Quantity {
    /// The amount in whole units, rounded up.
    pub fn units(self) -> i64 {
        self.in_steps_of(NANOS)
    }

    /// The amount in thousandths, rounded up.
    pub fn millis(self) -> i64 {
        self.in_steps_of(NANOS / 1000)
    }

    /// Rounded up to a thousandth, as resource amounts are stored.
    pub fn rounded(self) -> Self {
        let step = NANOS / 1000;
        Self { nanos: divide_up(self.nanos, step) * step, ..self }
    }

    pub fn is_whole(self) -> bool {
        self.nanos % NANOS == 0
    }

    fn in_steps_of(self, step: i128) -> i64 {
        divide_up(self.nanos, step).clamp(i64::MIN.into(), i64::MAX.into()) as i64
    }
}

/// Divides, rounding away from zero.
fn divide_up(amount: i128, step: i128) -> i128 {
    amount / step + (amount % step).signum()
}

impl FromStr for Quantity {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid =
            || error!(Invalid, "{text:?} is not a quantity: write a number and a suffix such as m, k, M, Mi or Gi");
        let too_large = || error!(Invalid, "the quantity {text:?} is too large");
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
        let digits_end = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len());
        let (number, suffix) = unsigned.split_at(digits_end);
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits: i128 = format!("{whole}{fraction}").parse().map_err(|_| invalid())?;
        let (notation, tens, factor) = if let Some(place) = DECIMAL.iter().position(|known| *known == suffix) {
            (Notation::Decimal, place as i32 * 3, 1)
        } else if let Some(place) = BINARY.iter().position(|known| *known == suffix) {
            (Notation::Binary, 9, 1i128 << (10 * place))
        } else {
            let exponent = suffix.strip_prefix(['e', 'E']).and_then(|digits| digits.parse::<i8>().ok());
            (Notation::Exponent, 9 + i32::from(exponent.ok_or_else(invalid)?), 1)
        };
        let tens = tens - fraction.len() as i32;
        let scaled = digits.checked_mul(factor).ok_or_else(too_large)?;
        let nanos = match 10i128.checked_pow(tens.unsigned_abs()) {
            Some(power) if tens < 0 => divide_up(scaled, power),
            None if tens < 0 => scaled.signum(),
            power => power.and_then(|power| scaled.checked_mul(power)).ok_or_else(too_large)?,
        };
        ensure!(nanos <= i128::from(i64::MAX) * NANOS, Invalid, "{}", too_large());
        Ok(Self { nanos: if text.starts_with('-') { -nanos } else { nanos }, notation })
    }
}

/// Kubernetes' canonical form: no fraction, and the largest suffix that loses nothing.
impl fmt::Display for Quantity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reduce = |mut amount: i128, base: i128, places: usize| {
            let mut place = 0;
            while amount % base == 0 && place + 1 < places {
                (amount, place) = (amount / base, place + 1);
            }
            (amount, place)
        };
        if self.nanos == 0 {
            return formatter.write_str("0");
        }
        if self.notation == Notation::Binary && self.is_whole() && self.nanos.abs() >= 1024 * NANOS {
            let (amount, place) = reduce(self.nanos / NANOS, 1024, BINARY.len());
            return write!(formatter, "{amount}{}", BINARY[place]);
        }
        match reduce(self.nanos, 1000, DECIMAL.len()) {
            (amount, place) if self.notation == Notation::Exponent && !DECIMAL[place].is_empty() => {
                write!(formatter, "{amount}e{}", place as i32 * 3 - 9)
            }
            (amount, place) => write!(formatter, "{amount}{}", DECIMAL[place]),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn prints_the_canonical_form() {
        let cases = [
            ("0.5", "500m"),
            ("0.0001", "1m"),
            ("1000", "1k"),
            ("1.5Gi", "1536Mi"),
            ("0.1Gi", "107374182400m"),
            ("12e6", "12e6"),
        ];
        for (written, canonical) in cases {
            assert_eq!(written.parse::<Quantity>().unwrap().rounded().to_string(), canonical);
        }
    }

    proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn printing_loses_nothing(text in "-?[0-9]{1,6}(\\.[0-9]{0,12})?(|n|u|m|k|M|G|Ki|Mi|Gi|e-?[0-9])") {
        let quantity: Quantity = text.parse().unwrap();
        prop_assert_eq!(quantity.to_string().parse::<Quantity>().unwrap().nanos, quantity.nanos);
    }

    }

    #[test]
    fn refuses_other_suffixes() {
        for text in ["1gi", "1GB", "1K", "", "Mi", "1.2.3", "1e99", "9223372036854775807.9999", "1 Mi"] {
            assert!(text.parse::<Quantity>().is_err(), "{text}");
        }
    }
}
