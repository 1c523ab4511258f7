//! A forked child must not hold the plugin's uverbs files through a descriptor or a doorbell
//! mapping.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, process, ptr};

use libloading::Library;
use mock_verbs::Device;
use rustix::time::{ClockId, clock_gettime};
use rustnet::sys::verbs::{self, CompletionQueue, QueueContextId};
use rustnet_test::{Env, Host, TestCase, TestComm, wait_until};

pub fn list_cases() -> Vec<TestCase> {
    let create_env = |maps_each_queue, vendor_id| {
        let device = Device { maps_each_queue, vendor_id, ..Device::new_infiniband("mlx5_0", 0) };
        Env::default().with_nics(vec![device])
    };
    let [mlx5, rxe, irdma] = [(false, 0x02c9), (true, 0), (false, 0x8086)];
    let create_case = |name, (maps_each_queue, vendor_id), body: fn(&Host)| {
        TestCase::new(format!("fork_guard::{name}"))
            .with_host(create_env(maps_each_queue, vendor_id), body)
    };
    vec![
        create_case("child_inherits_no_doorbell", mlx5, check_child_has_no_references),
        create_case("child_inherits_no_queue_mapping", rxe, check_child_has_no_references),
        create_case("child_inherits_no_push_page", irdma, check_child_has_no_references),
        create_case("child_keeps_mappings_of_other_users", rxe, check_foreign_mappings),
        create_case("thousands_of_queues_are_marked_in_batches", rxe, check_batches),
    ]
}

#[derive(Debug, Default, PartialEq)]
struct UverbsReferences {
    descriptor_count: usize,
    address_ranges: BTreeSet<String>,
}

fn read_references(pid: u32) -> UverbsReferences {
    let is_uverbs = |text: &str| text.contains("/infiniband/uverbs");
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let lines = maps.lines().filter(|line| is_uverbs(line));
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let link_targets = entries.filter_map(|entry| fs::read_link(entry.path()).ok());
    UverbsReferences {
        descriptor_count: link_targets
            .filter(|target| is_uverbs(&target.to_string_lossy()))
            .count(),
        address_ranges: lines.map(|line| line.split(' ').next().unwrap().into()).collect(),
    }
}

fn read_child_references() -> UverbsReferences {
    // SAFETY: the child makes only async-signal-safe calls, and is killed while it is stopped.
    unsafe {
        let pid = libc::fork();
        assert!(pid >= 0, "fork failed");
        if pid == 0 {
            libc::raise(libc::SIGSTOP);
            libc::_exit(0);
        }
        libc::waitpid(pid, ptr::null_mut(), libc::WUNTRACED);
        let nic_references = read_references(pid as u32);
        libc::kill(pid, libc::SIGKILL);
        libc::waitpid(pid, ptr::null_mut(), 0);
        nic_references
    }
}

#[track_caller]
fn wait_until_child_has_no_references() {
    wait_until("a child without uverbs references", || {
        (read_child_references() == UverbsReferences::default()).then_some(())
    });
}

fn check_child_has_no_references(host: &Host) {
    let net = host.open_plugin(None).init().unwrap();
    net.get_device_count().unwrap();
    let initial_count = read_references(process::id()).address_ranges.len();
    assert!(initial_count > 0);
    assert_eq!(read_child_references(), UverbsReferences::default());
    let _connections: Vec<_> = (0..12).map(|_| TestComm::connect_pair(&net, 0, 0)).collect();
    assert!(read_references(process::id()).address_ranges.len() >= initial_count + 8);
    wait_until_child_has_no_references();
}

/// Opens the first device and creates a CQ, as another library would. Returns the new mappings.
fn create_foreign_context() -> BTreeSet<String> {
    type CreateCq = unsafe extern "C" fn(usize, c_int, usize, usize, c_int) -> usize;
    let initial_ranges = read_references(process::id()).address_ranges;
    // SAFETY: these are the verbs' signatures, with pointers as words. The library stays loaded.
    unsafe {
        let library = Box::leak(Box::new(Library::new("libibverbs.so.1").unwrap()));
        let get_devices =
            library.get::<unsafe extern "C" fn(usize) -> *const usize>("ibv_get_device_list");
        let open_device = library.get::<unsafe extern "C" fn(usize) -> usize>("ibv_open_device");
        let context = open_device.unwrap()(*get_devices.unwrap()(0));
        assert_ne!(library.get::<CreateCq>("ibv_create_cq").unwrap()(context, 1, 0, 0, 0), 0);
    }
    &read_references(process::id()).address_ranges - &initial_ranges
}

fn check_foreign_mappings(host: &Host) {
    let mut address_ranges = create_foreign_context();
    let net = host.open_plugin(None).init().unwrap();
    net.get_device_count().unwrap();
    address_ranges.extend(create_foreign_context());
    let _connection = TestComm::connect_pair(&net, 0, 0);
    address_ranges.extend(create_foreign_context());
    assert_eq!(address_ranges.len(), 6);
    assert_eq!(read_child_references(), UverbsReferences { descriptor_count: 3, address_ranges });
}

fn check_batches(_: &Host) {
    const CQ_COUNT: usize = 4000;
    let get_cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
    let context = Arc::new(
        verbs::list_devices(
            verbs::load_library(rustnet::config::get_settings().ibverbs_lib.as_deref()).unwrap(),
        )
        .unwrap()[0]
            .open_device()
            .unwrap(),
    );
    let create_cq = || CompletionQueue::new(&context, 1, QueueContextId::generate_id()).unwrap();

    let start_cpu_time = get_cpu_time();
    let mut cqs: Vec<_> = (0..CQ_COUNT).map(|_| create_cq()).collect();
    let creation_time = get_cpu_time() - start_cpu_time;
    let start_cpu_time = get_cpu_time();
    fs::read("/proc/self/maps").unwrap();
    let scan_time = get_cpu_time() - start_cpu_time;
    // Two scans for each CQ would take CQ_COUNT times `scan_time`.
    assert!(creation_time < scan_time * CQ_COUNT as u32 / 4, "{creation_time:?}, {scan_time:?}");
    wait_until_child_has_no_references();

    // Each replacement takes the address and file offset of the CQ that was just destroyed.
    for _ in 0..100 {
        cqs.pop();
        cqs.push(create_cq());
        cqs.rotate_right(1);
    }
    wait_until_child_has_no_references();

    // The CPU budget for scans is exhausted, so these mappings appear inside a batch.
    cqs.push(create_cq());
    let foreign_ranges = create_foreign_context();
    cqs.push(create_cq());
    let get_later_ranges = {
        let initial_ranges = read_references(process::id()).address_ranges;
        move || &read_references(process::id()).address_ranges - &initial_ranges
    };
    wait_until("a later CQ is marked", || {
        cqs.push(create_cq());
        let inherited_ranges = read_child_references().address_ranges;
        assert!(inherited_ranges.is_superset(&foreign_ranges), "a foreign mapping was marked");
        (!inherited_ranges.is_superset(&get_later_ranges())).then_some(())
    });
}
