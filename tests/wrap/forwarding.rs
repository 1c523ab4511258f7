//! NCCL sees the vendor's tables, names and values, and rustnet's checks run in front of them.

use std::ptr::{null_mut, without_provenance_mut};
use std::{env, fs};

use libloading::os::unix::Library;
use rustnet_bindings::nccl::*;
use rustnet_host::{ABI_VERSIONS, Buffer, Plugin, Status, log};
use rustnet_test::{
    Env, Host, TestCase, TestComm, compile_c_library, compile_stub_plugin, get_artifact_path, gpu,
};

use crate::{
    LATEST_ABI_VERSION, Stub, find_address, get_library_path, init_wrapped_stub, make_case,
    make_wrapping_env,
};

const OTHER_TABLES_FLAGS: &[&str] = &["-DHAS_OTHER_TABLES"];

pub fn list_cases() -> Vec<TestCase> {
    let make_case =
        |name: &str, env, body: fn(&Host)| make_case(&format!("forwarding::{name}"), env, body);
    let preloading_env =
        make_wrapping_env().set("LD_PRELOAD", get_artifact_path("librustnet.so").display());
    let profile_env = make_wrapping_env().set("NCCL_TUNER_CONFIG_FILE", "{scratch}/profile.csv");
    let request_profiler = |env: Env| env.set("NCCL_RUSTNET_PROFILER_EVENTS", "network");
    let mut cases = vec![
        make_case("unwrapped_job_has_no_other_table", Env::default(), |host| {
            host.open_plugin(None).init().unwrap();
            assert_eq!(find_own_profiler_tables(), [false; 2]);
            for name in list_other_symbols() {
                assert_eq!(find_address("librustnet.so", &name), 0, "{name}");
            }
        }),
        make_case(
            "own_profiler_serves_if_the_vendor_has_none",
            request_profiler(make_wrapping_env()),
            |host| {
                init_wrapped_stub(host, LATEST_ABI_VERSION, &[]);
                assert_eq!(find_own_profiler_tables(), [true; 2]);
            },
        ),
        make_case(
            "default_profiler_excludes_own_profiler",
            request_profiler(Env::default()),
            |host| {
                let path = get_library_path(host, "libnccl-profiler.so");
                compile_c_library(&path, "char ncclProfiler_v5;", &[]);
                assert_eq!(find_own_profiler_tables(), [true; 2]);
                // SAFETY: the library has no code.
                let _profiler = unsafe { Library::new("libnccl-profiler.so") }.unwrap();
                assert_eq!(find_own_profiler_tables(), [false; 2]);
            },
        ),
        make_case(
            "named_profiler_excludes_own_profiler",
            request_profiler(Env::default())
                .set("NCCL_PROFILER_PLUGIN", "/opt/rustnet/inspector.so"),
            |_| assert_eq!(find_own_profiler_tables(), [false; 2]),
        ),
        make_case(
            "profiler_list_may_name_rustnet",
            Env::default().set("NCCL_PROFILER_PLUGIN", "inspector,librustnet.so"),
            |_| assert_eq!(find_own_profiler_tables(), [true; 2]),
        ),
        make_case("optional_parameters_pass", make_wrapping_env(), check_optional_parameters),
        make_case("preloading_leaves_the_vendor_its_symbols", preloading_env, |host| {
            check_call_forwarding(host, LATEST_ABI_VERSION)
        }),
        make_case(
            "profile_replaces_the_vendors_tuner",
            profile_env,
            check_vendor_tuner_replacement,
        ),
        make_case(
            "nccl_net_may_name_rustnet",
            make_wrapping_env().set("NCCL_NET", "RustNet"),
            |host| {
                init_wrapped_stub(host, LATEST_ABI_VERSION, &[]);
                assert_eq!(host.open_plugin(None).name(), "rustnet");
            },
        ),
        make_case("nccl_net_may_be_set_at_load", make_wrapping_env(), |host| {
            Stub::build_library(host, 11, &[r#"-DON_LOAD=setenv("NCCL_NET", "rustnet", 1)"#]);
            assert_eq!(host.open_plugin(None).name(), "rustnet");
        }),
        make_case(
            "other_nccl_net_warns_and_runs_the_guard",
            make_broken_nvls_env().set("NCCL_NET", "IB"),
            |host| {
                gpu::init_cuda();
                Stub::build_library(host, LATEST_ABI_VERSION, &[]);
                assert_eq!(host.open_plugin(None).name(), "Stub");
                assert_eq!(env::var("NCCL_NVLS_ENABLE").as_deref(), Ok("0"));
            },
        )
        .check_output(|outputs| assert_eq!(outputs[0].stderr.matches("no traffic").count(), 1)),
        make_case("guard_outlasts_the_vendors_variables", make_broken_nvls_env(), |host| {
            gpu::init_cuda();
            init_wrapped_stub(host, 11, &[r#"-DON_INIT=setenv("NCCL_NVLS_ENABLE", "2", 1)"#]);
            assert_eq!(env::var("NCCL_NVLS_ENABLE").as_deref(), Ok("0"));
        }),
        make_case("reopening_keeps_the_vendor_loaded", make_wrapping_env(), check_plugin_reopen),
        make_case(
            "erased_name_leads_to_rustnet",
            Env::default().set("NCCL_RUSTNET_WRAP", "libnccl-net.so"),
            check_default_name_resolution,
        ),
    ];
    cases.extend(ABI_VERSIONS.map(|version| {
        let name = format!("forwarding::v{version}::calls_reach_the_vendor");
        crate::make_case(&name, make_wrapping_env(), move |host| {
            check_call_forwarding(host, version)
        })
    }));
    cases
}

/// Returns whether NCCL would find the v4 and the v5 profiler table.
fn find_own_profiler_tables() -> [bool; 2] {
    ["ncclProfiler_v4", "ncclProfiler_v5"].map(|name| find_address("librustnet.so", name) != 0)
}

fn make_broken_nvls_env() -> Env {
    make_wrapping_env()
        .with_mock_gpu()
        .with_library("libnvidia-ml.so.1", get_artifact_path("libmock_cuda.so"))
        .set("MOCK_CUDA_GPUS", "0000:10:00.0,0000:20:00.0")
        .set("MOCK_CUDA_NVSWITCH", "healthy")
        .set("MOCK_CUDA_FAIL", "cuMulticastBindMem=1")
        .set("TMPDIR", "{scratch}")
}

/// Every symbol besides the net tables that NCCL 2.18 to 2.32 looks up in its net plugin.
fn list_other_symbols() -> impl Iterator<Item = String> {
    let version_ranges = [
        ("CollNetPlugin", 4..=12),
        ("GinPlugin", 11..=15),
        ("RmaPlugin", 13..=17),
        ("TunerPlugin", 1..=7),
        ("Profiler", 1..=8),
    ];
    version_ranges
        .into_iter()
        .flat_map(|(kind, versions)| versions.map(move |version| format!("nccl{kind}_v{version}")))
}

fn check_call_forwarding(host: &Host, version: u32) {
    let stub = Stub::build_library(host, version, OTHER_TABLES_FLAGS);
    let plugin = host.open_plugin(None);
    assert_eq!((plugin.version(), &*plugin.name()), (version, "Stub"));
    for other_version in ABI_VERSIONS.filter(|other_version| *other_version != version) {
        assert!(
            Plugin::load_library("librustnet.so", Some(other_version)).is_err(),
            "v{other_version}"
        );
    }
    for name in list_other_symbols() {
        assert_eq!(find_address("librustnet.so", &name), stub.find_address(&name), "{name}");
    }

    let net = plugin.init().unwrap();
    assert_eq!(net.plugin().name(), "StubAfterInit");
    assert_eq!(log::find_records("wrapping ").len(), 1);
    let stub_net = Plugin::load_library(&stub.0, None).unwrap().without_init();
    assert_eq!(net.get_all_properties().unwrap(), stub_net.get_all_properties().unwrap());

    let (sender, receiver) = TestComm::connect_pair(&net, 0, 1);
    assert_eq!(sender.comm.0, stub.find_address("stub_send_comm"));
    assert_eq!(receiver.comm.0, stub.find_address("stub_recv_comm"));
    if version >= 11 {
        assert_eq!(stub.get_variable("stub_last_context"), stub.find_address("stub_context"));
    }
    let regions = [&sender, &receiver].map(|connection| connection.allocate_region(1000, 1));
    assert_eq!(regions.map(|region| region.handle), [1, 2]);
    // The requests are the vendor's too.
    let requests = [sender.post_request(regions[0], 0), receiver.post_request(regions[1], 0)];
    let sizes = requests.map(|request| stub_net.test(request).unwrap().unwrap()[0]);
    assert_eq!(sizes, [1000, 500]);
    assert_eq!(receiver.wait_for_request(requests[1])[0], 500);

    stub.set_variable("stub_result", ncclRemoteError as usize);
    let errors = [
        net.reg_mr(sender.comm, Buffer::allocate_host(8).unwrap()).unwrap_err(),
        sender.try_post_request(regions[0], 0).unwrap_err(),
        receiver.try_post_request(regions[1], 0).unwrap_err(),
        net.test(requests[0]).unwrap_err(),
    ];
    assert_eq!(errors.map(|error| error.status), [Status::RemoteError; 4]);
    // NCCL's last error must stay the vendor's own message.
    assert!(!log::get_records().iter().any(|record| record.is_warning()));
}

/// TCPX has device offload, and no `regMrDmaBuf`.
fn check_optional_parameters(host: &Host) {
    let (stub, net) = init_wrapped_stub(host, LATEST_ABI_VERSION, &[]);
    let (listener, mut handle) = net.listen(0).unwrap();
    let (mut comm, mut request, mut device_handle) = (null_mut(), null_mut(), null_mut());
    // SAFETY: the symbol has this type, and the stub dereferences only the outputs.
    unsafe {
        let table = *(find_address("librustnet.so", "ncclNetPlugin_v12") as *const ncclNet_v12_t);
        assert!(
            table.iflush.is_none() && table.getDeviceMr.is_none() && table.setNetAttr.is_none()
        );
        assert_eq!(table.irecvConsumed.unwrap() as usize, stub.find_address("stub_irecv_consumed"));
        table.accept.unwrap()(without_provenance_mut(listener.0), &mut comm, &mut device_handle);
        assert_eq!(device_handle.addr(), stub.find_address("stub_device_handle"));
        let handle = handle.0.as_mut_ptr().cast();
        table.connect.unwrap()(null_mut(), 0, handle, &mut comm, &mut device_handle);
        assert_eq!(stub.get_variable("stub_last_device_handle"), (&raw mut device_handle).addr());
        let profiler_handle = without_provenance_mut(77);
        table.isend.unwrap()(comm, null_mut(), 0, 0, null_mut(), profiler_handle, &mut request);
        assert_eq!(stub.get_variable("stub_last_profiler_handle"), 77);
    }
}

/// aws-ofi-nccl names its own tuner in `init`.
fn check_vendor_tuner_replacement(host: &Host) {
    fs::write(host.scratch_dir().join("profile.csv"), "").unwrap();
    let on_init_flag = r#"-DON_INIT=setenv("NCCL_TUNER_PLUGIN", "libnccl-net-stub.so", 0)"#;
    let (stub, _net) =
        init_wrapped_stub(host, LATEST_ABI_VERSION, &[OTHER_TABLES_FLAGS[0], on_init_flag]);
    assert_eq!(env::var("NCCL_TUNER_PLUGIN").unwrap(), "librustnet.so");
    assert_eq!(find_address("librustnet.so", "ncclTunerPlugin_v7"), 0);
    let table_address = find_address("librustnet.so", "ncclTunerPlugin_v4");
    assert!(![0, stub.find_address("ncclTunerPlugin_v4")].contains(&table_address));
}

/// NCCL closes its plugin with the last communicator, and expects only physical devices afterwards.
fn check_plugin_reopen(host: &Host) {
    let (stub, net) = init_wrapped_stub(host, 10, &[]);
    assert_eq!(net.get_device_count().unwrap(), 2);
    assert_eq!(net.make_vdevice(&[0, 1]).unwrap(), 2);
    assert_eq!(net.get_device_count().unwrap(), 3);
    drop(net);

    let net = host.open_plugin(None).init().unwrap();
    assert_eq!(net.get_device_count().unwrap(), 2);
    assert_eq!(net.make_vdevice(&[0, 1]).unwrap(), 2);
    assert_eq!(net.get_device_count().unwrap(), 3);
    assert_eq!(net.make_vdevice(&[1, 0]).unwrap(), 3);
    assert_eq!(stub.get_variable("stub_init_count"), 1, "a v10 plugin gets one init for each load");

    // This vendor has dropped its fused devices.
    stub.set_variable("stub_device_count", 2);
    assert_eq!(net.get_device_count().unwrap(), 2);
    assert_eq!(net.make_vdevice(&[1, 0]).unwrap(), 2);
}

/// NCCL 2.28 opens `libnccl-net.so` after its last communicator, and that is the vendor's SONAME too.
fn check_default_name_resolution(host: &Host) {
    compile_stub_plugin(&get_library_path(host, "libnccl-net.so"), 11, &[]);
    host.open_plugin(Some(11)).init().unwrap().finalize().unwrap();
    let [default_name_address, own_name_address] =
        ["libnccl-net.so", "librustnet.so"].map(|name| find_address(name, "ncclNetPlugin_v11"));
    assert_eq!(default_name_address, own_name_address);
}
