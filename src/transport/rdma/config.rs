//! The settings of the RDMA transport.

use crate::config::Settings;
use crate::wire::qp_connect::QosParams;

/// NCCL's default for `NCCL_IB_AR_THRESHOLD`.
const DEFAULT_AR_THRESHOLD_BYTES: usize = 8192;
/// A service level has 4 bits.
const SERVICE_LEVEL_MASK: u8 = 0xf;

/// The settings of one connection's RDMA paths. Those of an HCA are in
/// [`IbConfig`](crate::ib::config::IbConfig).
#[derive(Clone, Copy, Debug)]
pub struct RdmaConfig {
    /// `NCCL_IB_QPS_PER_CONNECTION`: the number of QPs on each rail.
    pub qps_per_rail: usize,
    /// `NCCL_IB_SPLIT_DATA_ON_QPS`: whether to stripe a message over every QP, not every rail.
    pub splits_data_on_qps: bool,
    /// `NCCL_IB_AR_THRESHOLD`, in bytes.
    pub ar_threshold_bytes: usize,
    /// `NCCL_IB_ECE_ENABLE`.
    pub uses_ece: bool,
    /// `NCCL_IB_SL`.
    pub service_level: Option<u8>,
    /// `NCCL_IB_TC`.
    pub traffic_class: Option<u8>,
    /// `NCCL_IB_FIFO_TC`: the traffic class of CTS writes on RoCE.
    pub cts_traffic_class: Option<u8>,
    /// `NCCL_IB_MQP_RETRY_ALL`: whether every `ibv_modify_qp` error is retried, not only a timeout.
    pub retries_all_modify_errors: bool,
}

impl RdmaConfig {
    /// Copies the relevant values from `settings`.
    pub fn from_settings(settings: &Settings) -> Self {
        Self {
            qps_per_rail: settings.ib_qps_per_connection,
            splits_data_on_qps: settings.ib_split_data_on_qps,
            ar_threshold_bytes: settings.ib_ar_threshold.unwrap_or(DEFAULT_AR_THRESHOLD_BYTES),
            uses_ece: settings.ib_ece_enable,
            service_level: settings.ib_sl,
            traffic_class: settings.ib_tc,
            cts_traffic_class: settings.ib_fifo_tc,
            retries_all_modify_errors: settings.ib_mqp_retry_all,
        }
    }

    /// Returns the QoS of a sender's QPs. As in NCCL, `comm_traffic_class` is both the service level
    /// and the traffic class unless a variable overrides it.
    pub fn resolve_sender_qos(&self, comm_traffic_class: Option<u8>) -> QosParams {
        let service_level = self.service_level.or(comm_traffic_class).unwrap_or(0);
        QosParams {
            service_level: service_level & SERVICE_LEVEL_MASK,
            traffic_class: self.traffic_class.or(comm_traffic_class).unwrap_or(0),
        }
    }

    /// Returns the QoS of a receiver's QPs, which send only CTS messages and probes.
    pub(super) fn resolve_receiver_qos(&self, sender_qos: QosParams, is_roce: bool) -> QosParams {
        let cts_traffic_class = if is_roce { self.cts_traffic_class } else { None };
        QosParams {
            service_level: sender_qos.service_level & SERVICE_LEVEL_MASK,
            traffic_class: cts_traffic_class.unwrap_or(sender_qos.traffic_class),
        }
    }
}
