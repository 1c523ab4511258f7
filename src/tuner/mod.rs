//! Overrides NCCL's selection of algorithm, protocol and channel count with the rows of a profile.
//!
//! Each rank selects independently, and ranks that select differently hang. So a selection depends
//! only on the profile and on values that are equal on all ranks, and ranks compare their profiles.

mod chunk;
mod columns;
mod config;
mod consistency;
pub mod error;
pub mod forced_config;
mod fp8;
pub mod profile;
mod rules;

use std::collections::BTreeMap;
use std::sync::{Once, OnceLock};

use parking_lot::Mutex;
use tracing::{info, warn};

pub(crate) use self::chunk::ChunkQuery;
pub use self::config::{Algorithm, CollConfig, Collective, CostTable, Protocol};
use self::consistency::ProfileFlags;
use self::error::ProfileLoadError;
use self::forced_config::get_forced_config;
use self::profile::{Profile, ProfileRow};
pub use self::rules::{CollQuery, CommSize, Rules};
use crate::compat::{NcclVersion, get_quirks};
use crate::config::Settings;
use crate::error::{Result, error};
use crate::sys::{environment, get_host_name};
use crate::wire::peer_info::ProfileId;

/// The settings that the tuner uses.
pub(crate) struct TunerConfig {
    /// `NCCL_TUNER_CONFIG_FILE`.
    profile_path: Option<String>,
    /// `NCCL_RUSTNET_PROFILE_DIGEST`.
    expected_digest: Option<String>,
    /// `NCCL_TUNER_PLUGIN`.
    tuner_plugin: Option<String>,
    /// `NCCL_ALGO` or `NCCL_PROTO` is set.
    has_algo_or_proto: bool,
    /// `NCCL_CTA_POLICY` is set, and is not 0.
    has_cta_policy: bool,
    /// `NCCL_RUSTNET_QUIET`.
    is_quiet: bool,
}

impl TunerConfig {
    pub fn from_settings(settings: &Settings) -> Self {
        Self {
            profile_path: settings.tuner_config_file.clone(),
            expected_digest: settings.profile_digest.clone(),
            tuner_plugin: settings.tuner_plugin.clone(),
            has_algo_or_proto: settings.algo.is_some() || settings.proto.is_some(),
            has_cta_policy: settings.cta_policy.as_ref().is_some_and(|policy| policy != "0"),
            is_quiet: settings.quiet,
        }
    }

    /// Reads the profile at `profile_path`, and checks it against `expected_digest`.
    fn load_profile(&self) -> Result<Profile, ProfileLoadError> {
        let Some(path) = &self.profile_path else {
            return match self.expected_digest {
                Some(_) => Err(ProfileLoadError::DigestWithoutFile),
                None => Ok(Profile::default()),
            };
        };
        let profile = Profile::read_file(path.as_ref())
            .map_err(|cause| ProfileLoadError::Invalid { path: path.clone(), cause })?;
        let actual_digest = profile.compute_digest();
        if let Some(expected_digest) = &self.expected_digest
            && !expected_digest.eq_ignore_ascii_case(&actual_digest.to_string())
        {
            let (path, expected_digest) = (path.clone(), expected_digest.clone());
            return Err(ProfileLoadError::DigestMismatch { path, actual_digest, expected_digest });
        }
        Ok(profile)
    }
}

/// A process's profile, and the rules derived from it.
pub(crate) struct Tuner {
    config: TunerConfig,
    /// Read once, so that an edit of the file cannot make the ranks of a running job differ.
    profile: OnceLock<Result<Profile, ProfileLoadError>>,
    /// Shared by all communicators of one size and never freed, so no context of NCCL's dangles.
    rules_by_comm_size: Mutex<BTreeMap<CommSize, &'static Rules>>,
    profile_flags: ProfileFlags,
    net_init_once: Once,
}

impl Tuner {
    /// Reads no file: the profile is loaded at its first use.
    pub fn new(config: TunerConfig) -> Self {
        Self {
            config,
            profile: OnceLock::new(),
            rules_by_comm_size: Mutex::default(),
            profile_flags: ProfileFlags::default(),
            net_init_once: Once::new(),
        }
    }

    /// Whether the library exports a tuner. Even an idle one disables NCCL's CTA efficiency policy.
    pub fn is_enabled(&self) -> bool {
        let TunerConfig { profile_path, expected_digest, tuner_plugin, .. } = &self.config;
        let is_disabled =
            tuner_plugin.as_ref().is_some_and(|name| name.eq_ignore_ascii_case("none"));
        let has_profile = profile_path.is_some() || expected_digest.is_some();
        !is_disabled && (has_profile || get_forced_config().is_some())
    }

    fn get_profile(&self) -> Result<&Profile, &ProfileLoadError> {
        self.profile.get_or_init(|| self.config.load_profile()).as_ref()
    }

    /// Returns the value that this rank compares with other ranks.
    pub fn get_profile_id(&self) -> ProfileId {
        if !self.is_enabled() {
            return ProfileId::None;
        }
        match self.get_profile() {
            Ok(profile) => ProfileId::Profile(profile.compute_digest()),
            Err(error) => ProfileId::Unusable(error.to_string()),
        }
    }

    /// Called from the net plugin's init, through `ncclNetPlugin_v<net_abi_version>`. It never
    /// fails, since NCCL would then only select another network.
    pub fn prepare_for_net_init(&self, net_abi_version: u32) {
        if net_abi_version > 8 || !self.is_enabled() {
            return;
        }
        self.net_init_once.call_once(|| {
            if net_abi_version == 6 {
                warn!("NCCL 2.18 takes no tuner, so the profile has no effect");
            } else if get_quirks().needs_tuner_variable && self.config.tuner_plugin.is_none() {
                environment::set_variables(&[("NCCL_TUNER_PLUGIN", Some("librustnet.so"))]);
            }
        });
    }

    /// Publishes this rank's profile id to the node's other ranks of `comm_id`. Every rank's net
    /// init precedes any rank's [`Self::init_comm`], which so detects even a rank with no profile.
    pub fn join_communicator(&self, comm_id: u64) {
        self.profile_flags.publish_profile_id(comm_id, &self.get_profile_id());
    }

    /// The `init` of `ncclTunerPlugin_v<abi_version>`, which has a `comm_id` from v5. Fails if the
    /// profile is unusable or differs from that of another rank on this node.
    pub fn init_comm(
        &self,
        abi_version: u32,
        comm_size: CommSize,
        comm_id: Option<u64>,
    ) -> Result<&'static Rules> {
        let profile = self.get_profile().map_err(|error| {
            error!(InvalidUsage, "cannot use the tuner profile on {}: {error}", get_host_name())
        })?;
        if let Some(comm_id) = comm_id {
            self.profile_flags.ensure_matches_on_node(comm_id, &self.get_profile_id())?;
        }
        let mut rules_by_comm_size = self.rules_by_comm_size.lock();
        if let Some(path) = &self.config.profile_path
            && rules_by_comm_size.is_empty()
        {
            self.log_profile(path, profile, abi_version);
        }
        let leak_rules = || &*Box::leak(Box::new(build_rules(profile, comm_size)));
        Ok(*rules_by_comm_size.entry(comm_size).or_insert_with(leak_rules))
    }

    /// Logs the profile's digest, and each part of it that this NCCL cannot apply.
    fn log_profile(&self, path: &str, profile: &Profile, abi_version: u32) {
        let (row_count, digest) = (profile.rows.len(), profile.compute_digest());
        let summary = format!("tuning with {path}: {row_count} rows, digest {digest}");
        if self.config.is_quiet {
            info!("{summary}");
        } else {
            warn!("{summary}");
        }
        for skipped_row in &profile.skipped_rows {
            warn!("skipping a row of {path}, {skipped_row}");
        }
        if let Some((measured_version, version)) =
            profile.nccl_version.zip(NcclVersion::detect_version())
            && (measured_version.major, measured_version.minor) != (version.major, version.minor)
        {
            warn!(
                "{path} was measured on NCCL {measured_version}, and this job has {version}. It is \
                 applied; `rustnet tune --check` shows whether it is still faster"
            );
        }
        if abi_version < 3 {
            warn!(
                "NCCL before 2.22 passes no cost table to a tuner, so only a part of {path} \
                 applies: see docs/tuner.md"
            );
        }
        let has_reg_buff = |row: &ProfileRow| row.is_registered.is_some();
        let can_match_reg_buff = abi_version >= 4 && get_quirks().has_consistent_reg_buff;
        if profile.rows.iter().any(has_reg_buff) && !can_match_reg_buff {
            warn!(
                "the rows of {path} that set regBuff are not applied: NCCL before 2.27 passes no \
                 regBuff that is the same on all ranks"
            );
        }
        let is_conditional = |row: &ProfileRow| row.pipe_op_count.is_some() || has_reg_buff(row);
        let mut chunk_rows = profile.rows.iter().filter(|row| row.chunk_bytes.is_some());
        if let Some(row) = chunk_rows.find(|row| abi_version < 6 || is_conditional(row)) {
            let reason = match abi_version {
                ..6 => "NCCL before 2.30 does not call getChunkSize",
                _ => "NCCL passes neither numPipeOps nor regBuff to getChunkSize",
            };
            warn!("chunk_bytes is not applied in the row {row} of {path}: {reason}");
        }
        if self.config.has_cta_policy {
            warn!(
                "with a tuner profile, NCCL does not apply the efficiency policy of NCCL_CTA_POLICY"
            );
        }
    }

    /// The `getCollInfo` of tuner v1 and v2, which pass no cost table and do not validate the
    /// result. Selects only a pair that every communicator can run.
    pub fn select_pair_without_costs(
        &self,
        rules: &Rules,
        collective: Collective,
        message_bytes: usize,
        pipe_op_count: usize,
    ) -> Option<(Algorithm, Protocol)> {
        if self.config.has_algo_or_proto {
            return None;
        }
        let query = CollQuery { collective, message_bytes, pipe_op_count, is_registered: None };
        rules.find_matching_configs(query).find_map(|config| {
            let (algorithm, protocol) = config.algorithm.zip(config.protocol)?;
            let is_always_available = algorithm == Algorithm::Ring
                || (algorithm, collective) == (Algorithm::Tree, Collective::AllReduce);
            // LL128 corrupts data on some hardware.
            (is_always_available && protocol != Protocol::Ll128).then_some((algorithm, protocol))
        })
    }
}

fn build_rules(profile: &Profile, comm_size: CommSize) -> Rules {
    let mut rows = profile.rows.clone();
    rows.retain(|row| row.applies_to(comm_size));
    if !get_quirks().has_consistent_reg_buff {
        rows.retain(|row| row.is_registered.is_none());
    }
    let CommSize { node_count, rank_count } = comm_size;
    info!("{} rows of the profile are for {rank_count} ranks on {node_count} nodes", rows.len());
    Rules::new(&rows, comm_size)
}

/// The `getCollInfo` of tuner v3 and later. Applies the configuration that `rustnet tune` has
/// forced, or else `rules`, to `costs`.
pub(crate) fn select_config(
    rules: &Rules,
    query: CollQuery,
    costs: &mut CostTable,
) -> Option<CollConfig> {
    match get_forced_config() {
        None => rules.select_config(query, costs),
        Some(forced_config) => forced_config.select_config(rules.comm_size, costs),
    }
}
