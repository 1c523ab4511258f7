//! The settings that apply to the device list.

use crate::config::Settings;

/// The settings that control how devices are described and fused.
#[derive(Clone, Copy)]
pub struct DeviceConfig {
    /// `NCCL_IB_MERGE_NICS`.
    pub(super) allows_fusion: bool,
    /// `NCCL_IB_MERGE_VFS`.
    pub(super) merges_vfs: bool,
    /// `NCCL_NET_FORCE_MERGE` is set.
    pub(super) has_forced_fusion: bool,
    /// `NCCL_IB_DATA_DIRECT` is not 0.
    pub(super) is_data_direct_enabled: bool,
}

impl DeviceConfig {
    /// Copies the relevant values from `settings`.
    pub fn from_settings(settings: &Settings) -> Self {
        Self {
            allows_fusion: settings.ib_merge_nics,
            merges_vfs: settings.ib_merge_vfs,
            has_forced_fusion: settings.net_force_merge.is_some(),
            is_data_direct_enabled: settings.ib_data_direct > 0,
        }
    }
}
