//! Every behavior of NCCL that depends on its version. Other modules test these fields and compare
//! no version numbers.

use std::ops::RangeInclusive;
use std::sync::OnceLock;

use super::version::NcclVersion;

/// The releases in which GIN belongs to the net plugin, so that it is lost while rustnet is in use.
pub const NCCL_WITHOUT_GIN: RangeInclusive<NcclVersion> =
    NcclVersion::new(2, 28, 7)..=NcclVersion::new(2, 29, 3);

/// How the calling NCCL behaves. Each field states its value for an unknown version, which is what
/// a statically linked NCCL has.
#[derive(Clone, Copy, Debug)]
pub struct Quirks {
    /// 2.20: a node with NVLS raises its channel count to that of NVLS, and a node without does
    /// not. False if unknown.
    pub nvls_raises_channel_count: bool,
    /// Before 2.21: a tuner is loaded only from `NCCL_TUNER_PLUGIN`. True if unknown.
    pub needs_tuner_variable: bool,
    /// From 2.26: NCCL can request a PCIe mapping for a dma-buf. True if unknown.
    pub has_pcie_dmabuf_mapping: bool,
    /// From 2.27: `regBuff` is the same on all ranks of a collective. Earlier it also counts the
    /// registrations of previous CUDA graphs, which each rank makes only for its own transports.
    /// True if unknown.
    pub has_consistent_reg_buff: bool,
    /// Before 2.28.7: the device count that follows each `init` is taken for the number of physical
    /// devices. Later versions count once. True if unknown.
    pub recounts_devices_after_init: bool,
    /// From 2.28.7: `init` is not called if `NCCL_NET` names another network. True if unknown.
    pub skips_init_if_bypassed: bool,
    /// The version is in [`NCCL_WITHOUT_GIN`]. False if unknown.
    pub disables_gin: bool,
    /// From 2.29.2: NCCL uses the minimum of the ranks' `NCCL_NCHANNELS_PER_NET_PEER`. True if
    /// unknown.
    pub reconciles_net_peer_channels: bool,
}

/// How NCCL behaves when it calls through one version of the net ABI.
#[derive(Clone, Copy, Debug)]
pub struct NetAbiQuirks {
    /// Net ABI v8 (2.20 to 2.23): `regIsGlobal` is read. See [`Self::is_reg_global`].
    pub reads_reg_is_global: bool,
    /// From net ABI v11: `init` is called for each communicator, and returns a context.
    pub has_net_contexts: bool,
    /// Net ABI v11 (2.28 and 2.29): the plugin's name is erased with the last communicator. See
    /// [`library_alias`](super::library_alias).
    pub erases_plugin_name: bool,
}

impl Quirks {
    /// Returns the quirks of `version`, which is `None` if it is unknown.
    fn new(version: Option<NcclVersion>) -> Self {
        let is_at_least =
            |minor, patch| version.map(|version| version >= NcclVersion::new(2, minor, patch));
        Self {
            nvls_raises_channel_count: version
                .is_some_and(|version| (version.major, version.minor) == (2, 20)),
            needs_tuner_variable: !is_at_least(21, 0).unwrap_or(false),
            has_pcie_dmabuf_mapping: is_at_least(26, 0).unwrap_or(true),
            has_consistent_reg_buff: is_at_least(27, 0).unwrap_or(true),
            recounts_devices_after_init: !is_at_least(28, 7).unwrap_or(false),
            skips_init_if_bypassed: is_at_least(28, 7).unwrap_or(true),
            disables_gin: version.is_some_and(|version| NCCL_WITHOUT_GIN.contains(&version)),
            reconciles_net_peer_channels: is_at_least(29, 2).unwrap_or(true),
        }
    }
}

impl NetAbiQuirks {
    /// Returns the quirks of a call through `ncclNetPlugin_v<abi_version>`.
    pub fn new(abi_version: u32) -> Self {
        Self {
            reads_reg_is_global: abi_version == 8,
            has_net_contexts: abi_version >= 11,
            erases_plugin_name: abi_version == 11,
        }
    }

    /// Returns the `regIsGlobal` property of a device. When it is set, NCCL registers user buffers
    /// whether or not they use GPUDirect, receives into buffers that it registered on a send comm,
    /// and relies on a send being truncated to the size of its receive.
    pub fn is_reg_global(self, has_gpudirect: bool) -> bool {
        self.reads_reg_is_global && has_gpudirect
    }
}

/// Returns the quirks of this process's NCCL. Only a detected version is cached, since NCCL may be
/// loaded after an earlier call. Until then each call takes the dynamic loader's lock, so code that
/// runs for each registration or message must keep a copy.
pub fn get_quirks() -> Quirks {
    static DETECTED_VERSION: OnceLock<NcclVersion> = OnceLock::new();
    let detect_version = || {
        let version = NcclVersion::detect_version()?;
        Some(DETECTED_VERSION.get_or_init(|| version))
    };
    Quirks::new(DETECTED_VERSION.get().or_else(detect_version).copied())
}
