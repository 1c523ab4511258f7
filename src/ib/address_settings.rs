//! Applies NCCL's GID and P_Key variables to one port.
//!
//! The variables select among a port's addresses, and never exclude the port. An address that they
//! do not select is marked as a fallback, for a peer that the selected ones cannot reach.

use std::fmt;

use itertools::Itertools;

use super::config::AddressConfig;
use crate::config;
use crate::wire::address::AddressSetting::{self, *};
use crate::wire::address::{Gid, LinkLayer, Pkey};

/// The maximum number of GIDs, and of P_Keys, in a `PortInfo`. More would only enlarge the handshake.
const MAX_ADDRESSES: usize = 16;

/// Formats the value of `setting`, or returns `None` if it is unset.
fn format_setting_value(config: &AddressConfig, setting: AddressSetting) -> Option<String> {
    Some(match setting {
        GidIndex => config.gid_index?.to_string(),
        AddressFamily if config.family? == config::AddressFamily::V4 => "AF_INET".into(),
        AddressFamily => "AF_INET6".into(),
        AddressRange => config.range?.to_string(),
        RoceVersion => config.roce_version?.to_string(),
        PkeyValue => format!("{:#x}", config.pkey_value?),
        PkeyIndex => config.pkey_index?.to_string(),
    })
}

fn is_gid_selected(config: &AddressConfig, setting: AddressSetting, gid: &Gid) -> bool {
    match setting {
        GidIndex => config.gid_index == Some(gid.index),
        AddressFamily => config.family == Some(config::AddressFamily::from_address(gid.ip())),
        AddressRange => config.range.is_some_and(|range| range.contains(&gid.ip())),
        RoceVersion => config.roce_version == Some(gid.roce_version),
        PkeyValue | PkeyIndex => true,
    }
}

fn is_pkey_selected(config: &AddressConfig, setting: AddressSetting, pkey: &Pkey) -> bool {
    match setting {
        PkeyValue => config.pkey_value.is_some_and(|value| pkey.has_key(value)),
        PkeyIndex => config.pkey_index == Some(pkey.index),
        GidIndex | AddressFamily | AddressRange | RoceVersion => true,
    }
}

/// The variables that matched a port's tables at init. They stay active if the matching address is
/// removed, so that a fault does not move traffic to a network that the user did not select.
pub(super) struct AddressFilter {
    config: AddressConfig,
    active_settings: Vec<AddressSetting>,
    /// One for each variable that matched nothing, and is ignored on this port.
    pub warnings: Vec<UnmatchedSetting>,
}

/// A variable that matches no address of a port. `Display` omits the [remedy](Self::get_remedy).
#[derive(Debug, thiserror::Error)]
#[error(
    "{setting}={value} {} on {port_name}, so it is ignored. The candidates are {}",
    self.describe_mismatch(),
    .candidates.join(", ")
)]
pub struct UnmatchedSetting {
    /// The variable.
    pub setting: AddressSetting,
    /// Its value, formatted for display.
    pub value: String,
    /// The name of the port.
    pub port_name: String,
    /// The GIDs or P_Keys that remain, formatted for display.
    pub candidates: Vec<String>,
}

impl UnmatchedSetting {
    fn describe_mismatch(&self) -> &'static str {
        match self.setting {
            GidIndex => "is an empty GID table entry",
            PkeyValue | PkeyIndex => "matches no P_Key",
            AddressFamily | AddressRange | RoceVersion => "matches no GID",
        }
    }

    /// What the user can do about it.
    pub fn get_remedy(&self) -> &'static str {
        match self.setting {
            GidIndex => "Unset it: GID indices differ between hosts and pods",
            PkeyValue | PkeyIndex => "Correct it or unset it",
            AddressFamily | AddressRange | RoceVersion => "To exclude the NIC, use NCCL_IB_HCA",
        }
    }
}

impl AddressFilter {
    /// Matches the variables against `gids` on RoCE, and against `pkeys` on InfiniBand.
    pub fn new(
        config: AddressConfig,
        port_name: &str,
        link_layer: LinkLayer,
        gids: &[Gid],
        pkeys: &[Pkey],
    ) -> Self {
        let mut filter = Self { config, active_settings: Vec::new(), warnings: Vec::new() };
        match link_layer {
            LinkLayer::Roce => {
                let settings = [GidIndex, AddressFamily, AddressRange, RoceVersion];
                filter.activate_settings(port_name, &settings, gids, is_gid_selected);
            }
            LinkLayer::InfiniBand => {
                let settings = [PkeyValue, PkeyIndex];
                filter.activate_settings(port_name, &settings, pkeys, is_pkey_selected);
            }
        }
        filter
    }

    /// Activates each of `settings` that matches an entry of `table` which the earlier ones
    /// selected. As in NCCL, the first setting overrides the others.
    fn activate_settings<T: fmt::Display>(
        &mut self,
        port_name: &str,
        settings: &[AddressSetting],
        table: &[T],
        is_selected: fn(&AddressConfig, AddressSetting, &T) -> bool,
    ) {
        let mut selected_entries = table.iter().collect_vec();
        for &setting in settings {
            let Some(value) = format_setting_value(&self.config, setting) else { continue };
            let is_match = |entry: &&T| is_selected(&self.config, setting, entry);
            if selected_entries.iter().any(is_match) {
                selected_entries.retain(is_match);
                self.active_settings.push(setting);
                if setting == settings[0] {
                    return;
                }
            } else {
                let port = port_name.into();
                let candidates =
                    selected_entries.iter().take(MAX_ADDRESSES).map(ToString::to_string).collect();
                self.warnings.push(UnmatchedSetting {
                    setting,
                    value,
                    port_name: port,
                    candidates,
                });
            }
        }
    }

    /// Returns the GIDs to advertise to peers, best first. `gids` must not be empty.
    pub fn select_gids(&self, link_layer: LinkLayer, mut gids: Vec<Gid>) -> Vec<Gid> {
        let config = &self.config;
        if link_layer == LinkLayer::InfiniBand {
            let routable_gid = gids
                .iter()
                .find(|gid| gid.index == config.routable_flid_gid_index && gid.flid() != 0);
            return vec![*routable_gid.unwrap_or(&gids[0])];
        }
        // An address that is removed and added again may get another index.
        let has_forced_index = gids.iter().any(|gid| is_gid_selected(config, GidIndex, gid));
        let settings = self.active_settings.iter().copied();
        let settings = settings.filter(|setting| *setting != GidIndex || has_forced_index);
        for gid in &mut gids {
            gid.deselecting_setting =
                settings.clone().find(|setting| !is_gid_selected(config, *setting, gid));
        }
        // A table may also have the addresses of other containers, which have no `prefix_len`.
        let get_class = |gid: &Gid| (gid.deselecting_setting.is_some(), gid.class());
        let get_sort_key = |gid: &Gid| (get_class(gid), gid.prefix_len.is_none());
        gids.sort_by_key(get_sort_key);
        // The best GID of each class is kept, since that may be the only class that a peer has.
        let best_of_each_class = gids.iter().copied().unique_by(get_class);
        let advertised_gids = best_of_each_class.chain(gids.iter().copied()).unique();
        advertised_gids.take(MAX_ADDRESSES).sorted_by_key(get_sort_key).collect()
    }

    /// Returns the P_Keys to advertise to peers, best first.
    pub fn select_pkeys(&self, mut pkeys: Vec<Pkey>) -> Vec<Pkey> {
        for pkey in &mut pkeys {
            let mut settings = self.active_settings.iter().copied();
            pkey.deselecting_setting =
                settings.find(|setting| !is_pkey_selected(&self.config, *setting, pkey));
        }
        pkeys.sort_by_key(|pkey| (pkey.deselecting_setting.is_some(), !pkey.is_full_member()));
        pkeys.truncate(MAX_ADDRESSES);
        pkeys
    }
}
