//! A CronJob's schedule, in the syntax that Kubernetes takes.

use croner::Cron;
use croner::parser::{CronParser, Seconds, Year};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::object::{Json, after};

pub enum Schedule {
    Calendar(Box<Cron>, TimeZone),
    /// `@every 90s`
    Every(i64),
}

impl Schedule {
    /// Reads a CronJob's spec. An error names the field at fault.
    pub fn of(spec: &Value) -> Result<Self, (&'static str, String)> {
        let zone = match spec["timeZone"].as_str() {
            Some(name) => TimeZone::get(name).map_err(|_| ("timeZone", format!("unknown time zone {name:?}")))?,
            None => TimeZone::system(),
        };
        let text = spec["schedule"].text().trim();
        let invalid = |cause: &dyn std::fmt::Display| ("schedule", format!("{text:?} is not a schedule: {cause}"));
        if let Some(period) = text.strip_prefix("@every ") {
            return Ok(Self::Every(
                period.parse::<SignedDuration>().map_err(|cause| invalid(&cause))?.as_secs().max(1),
            ));
        }
        if text.contains("TZ=") {
            return Err(invalid(&"give the zone in timeZone"));
        }
        // croner also takes "last", "nearest weekday", "nth" and Sunday as 7; a cluster would refuse them.
        let unnamed = text.to_uppercase().replace("JUL", "").replace("WED", "");
        let weekdays = text.split_whitespace().nth(4).unwrap_or_default();
        if !text.starts_with('@')
            && (unnamed.contains(['L', 'W', '#', '+']) || weekdays.split([',', '-']).any(|day| day == "7"))
        {
            return Err(invalid(
                &"Kubernetes takes only numbers, names, *, ?, ranges, lists and steps, with Sunday as 0",
            ));
        }
        let parser =
            CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed).sloppy_ranges(true).build();
        let cron =
            parser.parse(&text.replace("@midnight", "@daily").replace('?', "*")).map_err(|cause| invalid(&cause))?;
        Ok(Self::Calendar(Box::new(cron), zone))
    }

    /// The first time after `time`.
    pub fn next(&self, time: Timestamp) -> Option<Timestamp> {
        match self {
            Self::Calendar(cron, zone) => {
                let whole = Timestamp::from_second(time.as_second()).ok()?.to_zoned_datetime(zone.clone());
                Some(cron.find_next_occurrence(&whole, false).ok()?.timestamp())
            }
            Self::Every(seconds) => Some(after(time, *seconds)),
        }
    }

    /// The last time that is after `since` and not after `now`.
    pub fn latest(&self, since: Timestamp, now: Timestamp) -> Option<Timestamp> {
        let latest = match self {
            Self::Calendar(cron, zone) => {
                let whole = Timestamp::from_second(now.as_second()).ok()?.to_zoned_datetime(zone.clone());
                cron.find_previous_occurrence(&whole, true).ok()?.timestamp()
            }
            Self::Every(seconds) => after(since, (now.as_second() - since.as_second()) / seconds * seconds),
        };
        (latest > since).then_some(latest)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn schedule(text: &str, zone: &str) -> Result<Schedule, (&'static str, String)> {
        Schedule::of(&json!({"schedule": text, "timeZone": zone}))
    }

    #[test]
    fn finds_the_next_time() {
        let saturday = "2027-01-02T11:20:30.5Z".parse().unwrap();
        for (text, zone, expected) in [
            ("*/15 * * * *", "UTC", "2027-01-02T11:30:00Z"),
            ("5/20 * * * ?", "UTC", "2027-01-02T11:25:00Z"),
            ("0 9 * * mon-fri", "Asia/Tokyo", "2027-01-04T00:00:00Z"),
            ("0 0 15 * WED", "UTC", "2027-01-06T00:00:00Z"),
            ("0 12 1 JUL *", "Europe/Berlin", "2027-07-01T10:00:00Z"),
            ("@midnight", "UTC", "2027-01-03T00:00:00Z"),
            ("@weekly", "UTC", "2027-01-03T00:00:00Z"),
        ] {
            assert_eq!(schedule(text, zone).unwrap().next(saturday).unwrap().to_string(), expected, "{text}");
        }
    }

    #[test]
    fn of_missed_times_only_the_last_counts() {
        let hourly = schedule("@hourly", "UTC").unwrap();
        let [since, now] = ["2026-01-01T00:00:00Z", "2027-01-02T11:20:30Z"].map(|text| text.parse().unwrap());
        let latest = hourly.latest(since, now).unwrap();
        assert_eq!(latest.to_string(), "2027-01-02T11:00:00Z");
        assert_eq!(hourly.latest(latest, now), None);
    }

    #[test]
    fn refuses_what_kubernetes_refuses() {
        for text in [
            "* * * * * *",
            "* * *",
            "0 0 L * *",
            "0 0 * * 7",
            "0 0 * * 1#2",
            "61 * * * *",
            "TZ=UTC 0 0 * * *",
            "@reboot",
        ] {
            assert!(schedule(text, "UTC").is_err(), "{text}");
        }
        assert!(matches!(schedule("@daily", "Mars/Olympus"), Err(("timeZone", _))));
    }
}
