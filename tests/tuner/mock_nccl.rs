//! NCCL's side of each version of the tuner interface.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::{env, fs};

use libloading::os::unix::Library;
use rustnet_bindings::nccl::*;
use rustnet_test::Env;

pub const BROADCAST: i32 = 0;
pub const REDUCE: i32 = 1;
pub const ALL_GATHER: i32 = 2;
pub const REDUCE_SCATTER: i32 = 3;
pub const ALL_REDUCE: i32 = 4;
pub const TREE: usize = 0;
pub const RING: usize = 1;
pub const COLLNET_DIRECT: usize = 2;
pub const COLLNET_CHAIN: usize = 3;
pub const NVLS: usize = 4;
pub const NVLS_TREE: usize = 5;
pub const PAT: usize = 6;
pub const LL: usize = 0;
pub const LL128: usize = 1;
pub const SIMPLE: usize = 2;

/// An algorithm, a protocol and a channel count.
pub type Selection = (usize, usize, i32);
/// What NCCL selects from [`make_default_costs`] without a tuner.
pub const DEFAULT_SELECTION: Selection = (RING, LL, 0);

pub fn make_default_costs() -> Vec<[f32; 3]> {
    let mut table = vec![[-1.0; 3]; 7];
    table[TREE] = [20.0, 22.0, 21.0];
    table[RING] = [10.0, 11.0, 12.0];
    table
}

pub fn make_profile_env() -> Env {
    Env::default().set("NCCL_TUNER_CONFIG_FILE", "{scratch}/profile.csv")
}

pub fn write_profile(content: impl AsRef<[u8]>) {
    fs::write(env::var("NCCL_TUNER_CONFIG_FILE").unwrap(), content).unwrap();
}

/// Returns the function table `symbol`, or `None` if `dlsym` returns null.
pub fn find_table<T>(symbol: &str) -> Option<&'static T> {
    // SAFETY: the library is rustnet and is never unloaded, and callers name the symbol's type.
    unsafe { Library::new("librustnet.so").unwrap().get::<*const T>(symbol).unwrap().as_ref() }
}

fn get_tuner_table<T>(version: u32) -> &'static T {
    find_table(&format!("ncclTunerPlugin_v{version}")).expect("the library exports no tuner")
}

#[derive(Debug)]
pub struct Tuner {
    pub version: u32,
    pub context: *mut c_void,
}

impl Tuner {
    /// Initializes a tuner for 16 ranks on 2 nodes.
    pub fn init_default(version: u32) -> Self {
        Self::init_tuner(version, rustnet::sys::generate_random(), 2, 16).unwrap()
    }

    pub fn init_tuner(
        version: u32,
        comm_id: u64,
        node_count: usize,
        rank_count: usize,
    ) -> Result<Self, ncclResult_t> {
        let mut context = null_mut();
        // SAFETY: the arguments are those of the version. A later table starts as an earlier one.
        let status = unsafe {
            match version {
                1 => {
                    get_tuner_table::<ncclTuner_v1_t>(1).init.unwrap()(rank_count, node_count, None)
                }
                2..=4 => get_tuner_table::<ncclTuner_v2_t>(version).init.unwrap()(
                    rank_count,
                    node_count,
                    None,
                    &mut context,
                ),
                _ => {
                    let init = get_tuner_table::<ncclTuner_v5_t>(version).init.unwrap();
                    init(
                        &mut context,
                        comm_id,
                        rank_count,
                        node_count,
                        None,
                        null_mut(),
                        null_mut(),
                    )
                }
            }
        };
        if status == ncclSuccess { Ok(Self { version, context }) } else { Err(status) }
    }

    pub fn get_coll_info(&self, collective: i32, message_bytes: usize) -> Selection {
        self.get_coll_info_with_costs(collective, message_bytes, 1, &make_default_costs())
    }

    /// Also asserts that `regBuff` does not affect the selection.
    pub fn get_coll_info_with_costs(
        &self,
        collective: i32,
        message_bytes: usize,
        pipe_op_count: i32,
        initial_costs: &[[f32; 3]],
    ) -> Selection {
        let [unregistered_selection, registered_selection] =
            self.get_coll_info_by_reg_buff(collective, message_bytes, pipe_op_count, initial_costs);
        assert_eq!(unregistered_selection, registered_selection);
        unregistered_selection
    }

    /// Returns the selections for `regBuff` 0 and 1. Also asserts that the call changes the
    /// availability of no entry in the cost table.
    pub fn get_coll_info_by_reg_buff(
        &self,
        collective: i32,
        message_bytes: usize,
        pipe_op_count: i32,
        initial_costs: &[[f32; 3]],
    ) -> [Selection; 2] {
        [0, 1].map(|is_registered| {
            let (mut tuned_costs, mut channel_count, mut pair) =
                (initial_costs.to_vec(), 0, [-1, -1]);
            let ([algorithm, protocol], &Self { version, context }) = (&mut pair, self);
            let (table, algorithm_count) =
                (tuned_costs.as_mut_ptr().cast(), initial_costs.len() as i32);
            // SAFETY: as in `init`.
            let status = unsafe {
                match version {
                    1 => get_tuner_table::<ncclTuner_v1_t>(1).getCollInfo.unwrap()(
                        collective,
                        message_bytes,
                        1,
                        1,
                        pipe_op_count,
                        algorithm,
                        protocol,
                        &mut channel_count,
                    ),
                    2 => get_tuner_table::<ncclTuner_v2_t>(2).getCollInfo.unwrap()(
                        context,
                        collective,
                        message_bytes,
                        1,
                        1,
                        pipe_op_count,
                        algorithm,
                        protocol,
                        &mut channel_count,
                    ),
                    3 => get_tuner_table::<ncclTuner_v3_t>(3).getCollInfo.unwrap()(
                        context,
                        collective,
                        message_bytes,
                        pipe_op_count,
                        table,
                        algorithm_count,
                        3,
                        &mut channel_count,
                    ),
                    _ => get_tuner_table::<ncclTuner_v4_t>(version).getCollInfo.unwrap()(
                        context,
                        collective,
                        message_bytes,
                        pipe_op_count,
                        table,
                        algorithm_count,
                        3,
                        is_registered,
                        &mut channel_count,
                    ),
                }
            };
            assert_eq!(status, ncclSuccess);
            if pair != [-1, -1] {
                return (pair[0] as usize, pair[1] as usize, channel_count);
            }
            let (initial_costs, tuned_costs) =
                (initial_costs.as_flattened(), tuned_costs.as_flattened());
            assert!(
                initial_costs
                    .iter()
                    .zip(tuned_costs)
                    .all(|(initial_cost, tuned_cost)| (*initial_cost < 0.0) == (*tuned_cost < 0.0))
            );
            let available_indexes =
                (0..tuned_costs.len()).filter(|&index| tuned_costs[index] >= 0.0);
            let min_cost_index = available_indexes
                .min_by(|&left_index, &right_index| {
                    tuned_costs[left_index].total_cmp(&tuned_costs[right_index])
                })
                .unwrap();
            (min_cost_index / 3, min_cost_index % 3, channel_count)
        })
    }

    /// As [`Self::get_chunk_size`], where NCCL has computed 777 bytes.
    pub fn get_default_chunk_size(
        &self,
        collective: i32,
        message_bytes: usize,
        algorithm: usize,
        protocol: usize,
    ) -> usize {
        self.get_chunk_size(collective, message_bytes, algorithm, protocol, 777)
    }

    /// `chunk_bytes` is the size that NCCL has computed.
    pub fn get_chunk_size(
        &self,
        collective: i32,
        message_bytes: usize,
        algorithm: usize,
        protocol: usize,
        mut chunk_bytes: usize,
    ) -> usize {
        let get_chunk_size = get_tuner_table::<ncclTuner_v6_t>(6).getChunkSize.unwrap();
        // SAFETY: as in `init`.
        let status = unsafe {
            get_chunk_size(
                self.context,
                collective,
                message_bytes,
                algorithm as _,
                protocol as _,
                1,
                &mut chunk_bytes,
            )
        };
        assert_eq!(status, ncclSuccess);
        chunk_bytes
    }

    pub fn destroy_tuner(self) {
        // SAFETY: as in `init`.
        let status = unsafe {
            match self.version {
                1 => get_tuner_table::<ncclTuner_v1_t>(1).destroy.unwrap()(),
                version @ 2..=4 => {
                    get_tuner_table::<ncclTuner_v2_t>(version).destroy.unwrap()(self.context)
                }
                version => {
                    get_tuner_table::<ncclTuner_v5_t>(version).finalize.unwrap()(self.context)
                }
            }
        };
        assert_eq!(status, ncclSuccess);
    }
}
