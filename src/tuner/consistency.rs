//! Detects ranks with different profiles, before they select different algorithms and hang.
//!
//! Ranks on different nodes compare ids in the connection handshake. Ranks on one node may never
//! connect through the net plugin, so each sets a host flag whose offset encodes its communicator's
//! id and its profile's.

use std::collections::VecDeque;

use parking_lot::Mutex;

use crate::error::{Result, bail};
use crate::host::flags;
use crate::sys::get_host_name;
use crate::wire::peer_info::ProfileId;

const MISMATCH_HINT: &str = "Ranks that select different algorithms hang, so give all of them the same \
    NCCL_TUNER_CONFIG_FILE";

/// A flag's offset has the profile id in its low bits, and the communicator id above them.
const PROFILE_ID_BITS: u32 = 22;
const PROFILE_ID_MASK: i64 = (1 << PROFILE_ID_BITS) - 1;
const COMM_ID_BITS: u32 = 40;
const COMM_ID_MASK: i64 = (1 << COMM_ID_BITS) - 1;
/// A flag is needed only while its communicator starts, and the kernel searches locks linearly.
const MAX_PUBLISHED_FLAGS: usize = 64;

impl ProfileId {
    /// All unusable profiles compare equal. They may be meant for another tuner, and rustnet's
    /// tuner fails its init on them anyway.
    fn to_bits(&self) -> u64 {
        match self {
            Self::None => 0,
            Self::Unusable(_) => 1,
            Self::Profile(digest) => digest.0,
        }
    }

    /// Fails with `ncclInvalidUsage` unless `remote_id` identifies the same profile. The host names
    /// are for the message.
    pub fn ensure_matches(
        &self,
        local_host: &str,
        remote_id: &Self,
        remote_host: &str,
    ) -> Result<()> {
        if self.to_bits() != remote_id.to_bits() {
            bail!(
                InvalidUsage,
                "{local_host} has {self}, but {remote_host} has {remote_id}. {MISMATCH_HINT}"
            );
        }
        Ok(())
    }
}

fn compute_flag_offset(comm_id: u64, profile_id: &ProfileId) -> i64 {
    let comm_bits = (comm_id ^ comm_id >> COMM_ID_BITS) as i64 & COMM_ID_MASK;
    let profile_bits = profile_id.to_bits() as i64 & PROFILE_ID_MASK;
    flags::TUNER_BASE_OFFSET | comm_bits << PROFILE_ID_BITS | profile_bits
}

/// The host flags through which this process publishes its profile id.
#[derive(Default)]
pub(super) struct ProfileFlags {
    /// Newest first.
    offsets: Mutex<VecDeque<i64>>,
}

impl ProfileFlags {
    /// Makes `profile_id` visible to this node's other ranks of `comm_id`.
    pub fn publish_profile_id(&self, comm_id: u64, profile_id: &ProfileId) {
        let mut offsets = self.offsets.lock();
        let offset = compute_flag_offset(comm_id, profile_id);
        if flags::set_flag(offset) {
            offsets.push_front(offset);
        }
        if offsets.len() > MAX_PUBLISHED_FLAGS
            && let Some(oldest_offset) = offsets.pop_back()
        {
            flags::clear_flag(oldest_offset);
        }
    }

    /// Publishes `profile_id`, and fails if another process has published another for `comm_id`.
    pub fn ensure_matches_on_node(&self, comm_id: u64, profile_id: &ProfileId) -> Result<()> {
        self.publish_profile_id(comm_id, profile_id);
        let offset = compute_flag_offset(comm_id, profile_id);
        let lower_offsets = offset & !PROFILE_ID_MASK..offset;
        let higher_offsets = offset + 1..(offset | PROFILE_ID_MASK) + 1;
        if [lower_offsets, higher_offsets].into_iter().any(flags::is_any_set_by_other_process) {
            bail!(
                InvalidUsage,
                "this rank has {profile_id}, but another rank on {} does not. {MISMATCH_HINT}",
                get_host_name()
            );
        }
        Ok(())
    }
}
