//! The device lists of `NCCL_IB_HCA` and `NCCL_SOCKET_IFNAME`.

use itertools::Itertools;

use super::nccl_value::{InvalidValue, split_integer};
use super::{FilterMismatch, FilterWarning, ValueError};

/// A comma list of `name[:port[:rail[:plane]]]`. Names match by prefix. At the very start, `^`
/// turns the list into one of exclusions, and then `=` makes the names exact.
#[derive(Clone, Debug, Default)]
pub struct DeviceFilter {
    text: String,
    is_exclusion: bool,
    is_exact: bool,
    entries: Vec<FilterEntry>,
}

/// One `name[:port[:rail[:plane]]]` of a [`DeviceFilter`].
#[derive(Clone, Debug, Default)]
pub struct FilterEntry {
    text: String,
    name: String,
    port: Option<i32>,
    /// The rail id to report to NCCL for the matching devices.
    pub rail: Option<i16>,
    /// The plane id to report to NCCL for the matching devices.
    pub plane: Option<i16>,
}

impl DeviceFilter {
    pub(super) fn parse(text: &str) -> Result<Self, InvalidValue<Self>> {
        let (is_exclusion, entry_list) = split_modifier(text, '^');
        let (is_exact, entry_list) = split_modifier(entry_list, '=');
        let entries =
            entry_list.split(',').filter(|entry| !entry.is_empty() && !entry.starts_with(':'));
        let filter = Self {
            text: text.into(),
            is_exclusion,
            is_exact,
            entries: entries.map(FilterEntry::parse).collect(),
        };
        if filter.entries.iter().all(|entry| is_well_formed(&entry.text)) {
            return Ok(filter);
        }
        let modifiers = &text[..text.len() - entry_list.len()];
        let entries = filter.entries.iter().map(FilterEntry::format_fields).join(",");
        Err(InvalidValue {
            reason: ValueError::NotDeviceList,
            substitute: Some((filter, format!("{modifiers}{entries}"))),
        })
    }

    /// NCCL ignores an `NCCL_SOCKET_IFNAME` of one byte.
    pub(super) fn parse_interfaces(text: &str) -> Result<Self, InvalidValue<Self>> {
        if text.len() > 1 { Self::parse(text) } else { Err(ValueError::SingleCharacter.into()) }
    }

    /// Returns the filter `=name,name,...`.
    pub fn from_exact_names<'a>(mut names: impl Iterator<Item = &'a str>) -> Self {
        Self::parse(&format!("={}", names.join(","))).unwrap_or_default()
    }

    /// Whether the variable has a value.
    pub fn is_set(&self) -> bool {
        !self.text.is_empty()
    }

    /// Whether the filter lists devices to include, and not devices to exclude.
    pub fn selects_by_name(&self) -> bool {
        !self.is_exclusion && !self.entries.is_empty()
    }

    /// Whether the filter includes the device `name` by its full name.
    pub fn has_exact_entry(&self, name: &str) -> bool {
        !self.is_exclusion && self.entries.iter().any(|entry| entry.name == name)
    }

    /// The variable's value.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Whether the filter selects the device `name`. `port` is `None` for an IP interface.
    pub fn allows_device(&self, name: &str, port: Option<u8>) -> bool {
        (self.entries.is_empty() || self.find_entry(name, port).is_some()) != self.is_exclusion
    }

    /// Returns the first entry that matches `name` and `port`.
    pub fn find_entry(&self, name: &str, port: Option<u8>) -> Option<&FilterEntry> {
        self.entries.iter().find(|entry| self.matches_entry(entry, name, port))
    }

    fn matches_entry(&self, entry: &FilterEntry, name: &str, port: Option<u8>) -> bool {
        let is_name_match =
            if self.is_exact { name == entry.name } else { name.starts_with(&entry.name) };
        is_name_match
            && entry
                .port
                .zip(port)
                .is_none_or(|(expected_port, port)| expected_port == i32::from(port))
    }

    /// Returns a warning for each entry that matches none of `devices`, or that is both one
    /// device's name and a prefix of another's. `devices` holds names and port numbers.
    pub fn check_entries(
        &self,
        variable: &str,
        devices: &[(&str, Option<u8>)],
    ) -> Vec<FilterWarning> {
        let mut warnings = Vec::new();
        for entry in &self.entries {
            let matched_devices =
                devices.iter().filter(|(name, port)| self.matches_entry(entry, name, *port));
            let (equal_names, longer_names): (Vec<_>, Vec<_>) =
                matched_devices.map(|(name, _)| *name).partition(|name| *name == entry.name);
            let mismatch = match (equal_names.is_empty(), longer_names.is_empty()) {
                (true, true) => {
                    let format_device =
                        |(name, port): &(&str, Option<u8>)| match entry.port.and(*port) {
                            Some(port) => format!("{name}:{port}"),
                            None => (*name).into(),
                        };
                    FilterMismatch::NoMatch {
                        device_names: devices.iter().map(format_device).dedup().collect(),
                    }
                }
                (false, false) => FilterMismatch::PrefixMatch {
                    longer_names: longer_names.into_iter().dedup().map(String::from).collect(),
                },
                _ => continue,
            };
            let is_prefix_match = matches!(mismatch, FilterMismatch::PrefixMatch { .. });
            // Job scripts routinely exclude these, whether or not the host has them.
            let is_common_exclusion = ["docker", "virbr", "veth", "br-"]
                .iter()
                .any(|prefix| entry.name.starts_with(prefix));
            if self.is_exclusion && is_common_exclusion && !is_prefix_match {
                continue;
            }
            warnings.push(FilterWarning {
                variable: variable.into(),
                value: self.text.clone(),
                entry: entry.text.clone(),
                mismatch,
                suggested_value: self.suggest_value(devices, is_prefix_match),
            });
        }
        warnings
    }

    /// Returns the list without stray punctuation, and without the entries that would still match
    /// nothing.
    fn suggest_value(
        &self,
        devices: &[(&str, Option<u8>)],
        should_make_exact: bool,
    ) -> Option<String> {
        let has_modifier = |modifier| self.text.contains(modifier);
        let tokens = self.text.split([',', ';', ' ', '\r', '\n', '\t']);
        let mut entries = Vec::new();
        for token in tokens.map(|token| token.trim_matches(['^', '=', '"', '\'', '*'])) {
            let token = &correct_port(token, devices);
            let entry = FilterEntry::parse(token);
            let prefix_filter = Self::default();
            let matched_devices = devices
                .iter()
                .filter(|(name, port)| prefix_filter.matches_entry(&entry, name, *port));
            let matched_names: Vec<_> = matched_devices.map(|(name, _)| *name).collect();
            if token.is_empty() || matched_names.is_empty() {
                continue;
            }
            // An exact list must contain each name that the prefix matched.
            if (should_make_exact || has_modifier('='))
                && !matched_names.contains(&entry.name.as_str())
            {
                entries
                    .extend(matched_names.iter().map(|name| token.replacen(&entry.name, name, 1)));
            } else {
                entries.push(token.into());
            }
        }
        entries.dedup();
        let exclusion_modifier = if has_modifier('^') { "^" } else { "" };
        let exact_modifier = if should_make_exact || has_modifier('=') { "=" } else { "" };
        (!entries.is_empty())
            .then(|| format!("{exclusion_modifier}{exact_modifier}{}", entries.join(",")))
    }
}

/// Returns whether `text` starts with `modifier`, and the text after it.
fn split_modifier(text: &str, modifier: char) -> (bool, &str) {
    (text.starts_with(modifier), text.strip_prefix(modifier).unwrap_or(text))
}

/// If `token` has a port field and names a device with exactly one port, substitutes that port.
fn correct_port(token: &str, devices: &[(&str, Option<u8>)]) -> String {
    let mut fields = token.split(':').map(String::from).collect_vec();
    if let [name, port, ..] = &mut fields[..]
        && let Ok((_, Some(only_port))) =
            devices.iter().filter(|(device_name, _)| device_name == name).exactly_one()
    {
        *port = only_port.to_string();
    }
    fields.join(":")
}

/// Whether each field after the name is empty or a decimal number.
fn is_well_formed(entry: &str) -> bool {
    entry.split(':').skip(1).all(|field| field.is_empty() || field.trim().parse::<i32>().is_ok())
}

impl FilterEntry {
    /// NCCL reads each field with `atoi`, so one with no digits is 0, and -1 means any.
    fn parse(text: &str) -> Self {
        let mut fields = text.split(':');
        let name = fields.next().unwrap_or_default().into();
        let mut parse_field = || {
            let field = fields.next().filter(|field| !field.is_empty())?;
            let value = split_integer(field, 10).map_or(0, |(value, _)| value as i32);
            (value != -1).then_some(value)
        };
        let port = parse_field();
        let [rail, plane] = [parse_field(), parse_field()].map(|id| id.map(|id| id as i16));
        Self { text: text.into(), name, port, rail, plane }
    }

    fn format_fields(&self) -> String {
        let fields = [self.port, self.rail.map(i32::from), self.plane.map(i32::from)];
        let fields = fields.map(|field| field.map_or(String::new(), |value| value.to_string()));
        format!("{}:{}", self.name, fields.join(":")).trim_end_matches(':').into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEVICES: [(&str, Option<u8>); 4] =
        [("mlx5_0", Some(1)), ("mlx5_1", Some(1)), ("mlx5_11", Some(1)), ("bnxt0", Some(2))];

    fn select_devices(text: &str) -> Vec<&str> {
        let filter = DeviceFilter::parse(text).unwrap();
        DEVICES
            .iter()
            .filter(|(name, port)| filter.allows_device(name, *port))
            .map(|(name, _)| *name)
            .collect()
    }

    fn get_remedy(text: &str) -> Option<String> {
        let warnings = DeviceFilter::parse(text).unwrap().check_entries("V", &DEVICES);
        warnings.first().map(FilterWarning::get_remedy)
    }

    #[test]
    fn filter_selects_the_same_devices_as_nccl() {
        assert_eq!(select_devices("mlx5_1"), ["mlx5_1", "mlx5_11"]);
        assert_eq!(select_devices("=mlx5_1,bnxt0:1"), ["mlx5_1"]);
        assert_eq!(select_devices("^mlx5"), ["bnxt0"]);
        assert_eq!(select_devices("^=mlx5_0,^=mlx5_1"), ["mlx5_1", "mlx5_11", "bnxt0"]);
    }

    #[test]
    fn malformed_fields_are_read_with_atoi() {
        for (text, expected_value) in [
            ("^=mlx5_0:first,bnxt0", "^=mlx5_0:0,bnxt0"),
            ("mlx5_0:1;mlx5_1:2", "mlx5_0:1:2"),
            ("mlx5_0::3x:-1", "mlx5_0::3"),
        ] {
            assert_eq!(
                DeviceFilter::parse(text).unwrap_err().substitute.unwrap().1,
                expected_value
            );
        }
        assert!(DeviceFilter::parse_interfaces("^").unwrap_err().substitute.is_none());
    }

    #[test]
    fn malformed_list_suggests_corrected_value() {
        for (text, expected_value) in [
            ("^=mlx5_0,^=mlx5_1", "^=mlx5_0,mlx5_1"),
            ("mlx5_0, bnxt0:2", "mlx5_0,bnxt0:2"),
            ("\"mlx5_0\"", "mlx5_0"),
            ("mlx5_1,bnxt", "=mlx5_1,bnxt0"),
            ("mlx5_0,mlx4_0", "mlx5_0"),
        ] {
            assert_eq!(
                get_remedy(text),
                Some(format!("You probably mean V={expected_value}")),
                "{text}"
            );
        }
        assert_eq!(get_remedy("mlx5,bnxt0:2"), None);
    }
}
