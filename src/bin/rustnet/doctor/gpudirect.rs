//! The plugin's GPUDirect self-test, on each pair of an idle GPU and a NIC that NCCL would use.

use std::sync::{Arc, mpsc};
use std::thread;

use itertools::Itertools;
use rustnet::config::get_settings;
use rustnet::ib::config::IbConfig;
use rustnet::ib::discovery::PortDiscovery;
use rustnet::ib::port::IbPort;
use rustnet::safety::gpudirect::{GdrConfig, GdrTester};
use rustnet::safety::nvls::is_idle;
use rustnet::sys::cuda::{self, DeviceAttribute, Gpu, PrimaryContext};
use rustnet::sys::rlimit;

use super::report::{Finding, Report};

/// Adds a finding about dma-buf, and one for each GPU or each of its NICs.
pub fn run_checks(report: &mut Report) {
    let gpus = match cuda::initialize_driver().and_then(|()| Gpu::list_gpus()) {
        Ok(gpus) => gpus,
        Err(error) => return report.add_finding(Finding::new_unknown("GPUs", error)),
    };
    rlimit::raise_memlock();
    let ports =
        &PortDiscovery::discover_ports(&IbConfig::from_settings(get_settings())).usable_ports;
    if !ports.is_empty() {
        report.add_finding(check_dmabuf(ports));
    }
    let tester = &GdrTester::new(GdrConfig::from_settings(get_settings()));
    // Creating a CUDA context takes a large fraction of a second, so each GPU has a thread.
    let (sender, receiver) = mpsc::channel();
    thread::scope(|scope| {
        for gpu in gpus {
            let sender = sender.clone();
            scope.spawn(move || check_gpu(gpu, ports, tester, &|finding| _ = sender.send(finding)));
        }
        drop(sender);
        for finding in receiver {
            report.add_finding(finding);
        }
    });
}

fn check_dmabuf(ports: &[Arc<IbPort>]) -> Finding {
    let (supported_nics, unsupported_nics): (Vec<_>, Vec<_>) =
        ports.iter().partition(|port| port.hca.supports_dmabuf());
    let [supported_nics, unsupported_nics] = [supported_nics, unsupported_nics]
        .map(|ports| if ports.is_empty() { "none".into() } else { ports.iter().join(", ") });
    Finding::new_ok(
        "dma-buf",
        format!("NICs with it: {supported_nics}; without: {unsupported_nics}"),
    )
}

fn check_gpu(gpu: Gpu, ports: &[Arc<IbPort>], tester: &GdrTester, add_finding: &dyn Fn(Finding)) {
    let [rdma_label, dmabuf_label] = [DeviceAttribute::GpuDirectRdma, DeviceAttribute::DmaBuf]
        .map(|attribute| if gpu.supports_attribute(attribute) { "yes" } else { "no" });
    let attributes = format!("the driver reports GPUDirect {rdma_label}, dma-buf {dmabuf_label}");
    let near_ports =
        ports.iter().filter(|port| port.hca.topology().is_within_gdr_level(gpu)).collect_vec();
    let report_untested = |reason: &str| {
        add_finding(Finding::new_unknown(gpu, format!("{attributes}; not tested, as {reason}")));
    };
    if ports.is_empty() {
        let evidence = format!("{attributes}; there is no RDMA port to use it");
        return add_finding(Finding::new_ok(gpu, evidence));
    } else if !gpu.supports_attribute(DeviceAttribute::GpuDirectRdma) {
        return add_finding(Finding::new_ok(
            gpu,
            format!("{attributes}; RDMA will use host memory"),
        ));
    } else if near_ports.is_empty() {
        let evidence = format!("{attributes}; no NIC is near enough for NCCL to use it");
        let fix = "See `nvidia-smi topo -m` and NCCL_NET_GDR_LEVEL.";
        return add_finding(Finding::new_warning(gpu, evidence).with_fix(fix));
    } else if !is_idle(&gpu) || !gpu.is_shareable() {
        return report_untested("a context could disturb a job on this GPU");
    }
    let _context = match PrimaryContext::retain_for_gpu(gpu) {
        Ok(context) => context,
        Err(error) => return report_untested(&error.to_string()),
    };
    for port in near_ports {
        let check_name = format!("{gpu} and {port}");
        add_finding(match tester.run_self_test(port, gpu) {
            Ok(()) => Finding::new_ok(check_name, format!("{attributes}; the self-test passed")),
            Err(failure) if failure.kind.is_inconclusive() => {
                Finding::new_unknown(check_name, failure)
            }
            Err(failure) => {
                Finding::new_warning(check_name, format!("{failure}; RDMA will use host memory"))
                    .with_fix(failure.kind.get_remedy())
            }
        });
    }
}
