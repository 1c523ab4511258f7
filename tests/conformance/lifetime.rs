//! Single-host tests: properties, loopback, `init` and `finalize`.

use std::path::Path;

use rustnet_host::{Comm, MemoryType};
use rustnet_test::{TestComm, assert_never, count_open_descriptors, wait_until};

use crate::fixture::{HostContext, NamedTest, list_named_tests};
use crate::traffic::{Traffic, make_sample_schedule};

pub const TESTS: &[NamedTest] = list_named_tests![
    properties_are_valid_for_nccl,
    both_comms_progress_on_one_thread,
    init_can_be_repeated,
    unused_listeners_leak_no_descriptors,
    finalize_releases_resources_after_abort,
];

fn properties_are_valid_for_nccl(context: &HostContext) {
    let version = context.fixture.abi_version;
    assert_eq!(context.net.plugin().name(), "rustnet");
    let devices = context.net.get_all_properties().unwrap();
    assert!(!devices.is_empty());
    for (device_index, device) in devices.iter().enumerate() {
        println!("{device:?}");
        assert!(
            devices[..device_index].iter().all(|other_device| other_device.name != device.name)
        );
        assert!(device.pci_path.as_ref().is_none_or(|path| Path::new(path).is_absolute()));
        assert_eq!(device.ptr_support & 1, 1, "every device supports NCCL_PTR_HOST");
        assert_eq!(device.offers_gpudirect(), context.config.memory_type == MemoryType::Cuda);
        assert!(device.speed_mbps > 0 && device.max_comm_count > 0);
        assert_eq!((device.latency_us, device.max_recv_count), (0.0, 8));
        assert_eq!(device.net_device_type, (version >= 7).then_some((0, 0)));
        let expected_reg_is_global = i32::from(version == 8 && device.offers_gpudirect());
        assert_eq!(device.reg_is_global, (version >= 8).then_some(expected_reg_is_global));
        assert_eq!(device.force_flush, (version >= 9).then_some(0));
        assert_eq!(device.members, (version >= 9).then(|| vec![device_index as i32]));
        for max_bytes in [device.max_p2p_bytes, device.max_collective_bytes] {
            assert!(version < 9 || (1 << 30..=1 << 40).contains(&max_bytes.unwrap()));
        }
        assert_eq!(device.max_multi_request_count, (version >= 11).then_some(1));
        assert_eq!(device.rail_id.zip(device.plane_id), (version >= 12).then_some((-1, -1)));
    }
}

/// Runs the sample schedule between two comms on this thread, and closes them.
pub fn transfer_on_one_thread(
    (mut sender, mut receiver): (TestComm, TestComm),
    memory_type: MemoryType,
) {
    (sender.memory_type, receiver.memory_type) = (memory_type, memory_type);
    let mut traffic =
        [&sender, &receiver].map(|connection| Traffic::new(connection, &make_sample_schedule()));
    wait_until("both comms to finish", || {
        while traffic[0].poll_requests_once(8) | traffic[1].poll_requests_once(8) {}
        traffic.iter().all(Traffic::is_done).then_some(())
    });
    traffic.into_iter().for_each(|traffic| traffic.finish_transfers(8));
    sender.close_comm();
    receiver.close_comm();
}

fn both_comms_progress_on_one_thread(context: &HostContext) {
    let device = context.config.device_index;
    transfer_on_one_thread(
        TestComm::connect_pair(&context.net, device, device),
        context.config.memory_type,
    );
}

fn init_can_be_repeated(context: &HostContext) {
    let (devices, device) =
        (context.net.get_all_properties().unwrap(), context.config.device_index);
    let existing_pair = TestComm::connect_pair(&context.net, device, device);
    let second_net = context.net.plugin().init().unwrap();
    assert_eq!(second_net.get_all_properties().unwrap(), devices);
    second_net.finalize().unwrap();
    transfer_on_one_thread(existing_pair, MemoryType::Host);
}

fn unused_listeners_leak_no_descriptors(context: &HostContext) {
    let open_and_close_listener = || {
        let (listener, _) = context.net.listen(context.config.device_index).unwrap();
        assert_eq!(context.net.accept(listener).unwrap(), None);
        context.net.close_listen(listener).unwrap();
    };
    open_and_close_listener();
    let initial_descriptor_count = count_open_descriptors();
    (0..50).for_each(|_| open_and_close_listener());
    assert!(count_open_descriptors() <= initial_descriptor_count);
}

/// No call cancels a pending `connect`, and NCCL does not close its listeners on abort.
fn finalize_releases_resources_after_abort(context: &HostContext) {
    if context.fixture.abi_version < 11 {
        return;
    }
    let device = context.config.device_index;
    let simulate_abort = || {
        let net = context.net.plugin().init().unwrap();
        let [(unaccepted_listener, mut handle), (unused_listener, _)] =
            [(); 2].map(|()| net.listen(device).unwrap());
        let send_comm: Option<Comm> = net.connect(device, &mut handle).unwrap();
        assert_never("a connection", || net.accept(unused_listener).unwrap());
        send_comm.into_iter().for_each(|comm| net.close_send(comm).unwrap());
        net.finalize().unwrap();
        for listener in [unaccepted_listener, unused_listener] {
            context.net.accept(listener).expect_err("the listener should be closed by finalize");
        }
    };
    let count_resources = || {
        let nic_report = context.config.env.has_nics().then(|| context.get_nic_report());
        (count_open_descriptors(), nic_report.map_or(0, |report| report.queue_pairs.len()))
    };
    simulate_abort();
    let initial_counts = count_resources();
    (0..3).for_each(|_| simulate_abort());
    wait_until("everything to be released", || {
        let current_counts = count_resources();
        (current_counts.0 <= initial_counts.0 && current_counts.1 <= initial_counts.1).then_some(())
    });
}
