//! What each rank does in each benchmark.

use std::time::{Duration, Instant};
use std::{fs, hint, process, thread};

use anyhow::{Context, Result, ensure};
use rustnet_host::{InternalTransport, Plugin, compute_median};
use rustnet_test::get_artifact_path;

use crate::bootstrap::Bootstrap;
use crate::mesh::{Mesh, Topology};
use crate::ring::run_all_reduce;
use crate::{Benchmark, Metric, Options, run_command};

const ROUND_TRIP_COUNT: usize = 2000;
/// The shortest sample of all-reduces.
const MIN_RING_SECONDS: f64 = 0.25;
const WARM_EXCHANGE_COUNT: u32 = 40;
const LINK_COUNT: usize = 2;
const LINK_UP_TIMEOUT: Duration = Duration::from_secs(5);
/// The duration of a throughput sample at the rate of one link.
const THROUGHPUT_SECONDS: f64 = 1.0;

/// Sets up the transport and the connections, and runs the benchmark of `options`.
pub fn run_rank(options: &Options, bootstrap: &mut Bootstrap) -> Result<Vec<Metric>> {
    if options.has_veth_links() {
        create_links(options.link_mbps, bootstrap)?;
    }
    let plugin = if options.is_baseline {
        let path = &options.baseline_library;
        InternalTransport::Socket
            .load_transport(path)
            .with_context(|| path.display().to_string())?
            .0
    } else {
        let path = options.plugin_path.clone();
        Plugin::load_library(path.unwrap_or_else(|| get_artifact_path("librustnet.so")), None)?
    };
    let initial_descriptor_count = count_descriptors()?;
    let net = plugin.init()?;
    let devices = match options.benchmark {
        Benchmark::FusedInterfaces if !options.is_baseline => vec![net.make_vdevice(&[0, 1])?],
        Benchmark::Interfaces | Benchmark::FusedInterfaces => vec![0, 1],
        Benchmark::Latency | Benchmark::AllToAll | Benchmark::Ring => vec![0],
    };
    let (default_channel_count, default_message_bytes) = match options.benchmark {
        Benchmark::Latency => (4, 5 << 10),
        Benchmark::AllToAll => (2, 16 << 10),
        Benchmark::Ring | Benchmark::Interfaces | Benchmark::FusedInterfaces => (2, 512 << 10),
    };
    let channel_count = usize::from(options.channel_count.unwrap_or(default_channel_count));
    let message_bytes = options.message_bytes.unwrap_or(default_message_bytes) as usize;
    let topology =
        if options.benchmark == Benchmark::Ring { Topology::Ring } else { Topology::AllToAll };
    let mut mesh = Mesh::new(net, topology);
    for (device_index, device) in devices.iter().enumerate() {
        let device_channel_count = (device_index..channel_count).step_by(devices.len()).count();
        mesh.connect_channels(*device, bootstrap, device_channel_count, message_bytes)?;
    }
    match options.benchmark {
        Benchmark::Latency => measure_latency(&mesh, bootstrap.rank),
        Benchmark::AllToAll => measure_all_to_all(&mesh, bootstrap, initial_descriptor_count),
        Benchmark::Ring => measure_ring(&mesh, bootstrap, options.has_spinning_thread),
        Benchmark::Interfaces | Benchmark::FusedInterfaces => {
            measure_throughput(&mesh, bootstrap, message_bytes, options.link_mbps)
        }
    }
}

fn count_descriptors() -> Result<usize> {
    Ok(fs::read_dir("/proc/self/fd")?.count())
}

/// Joins the namespaces of two ranks with rate-limited veth pairs, each in its own subnet.
fn create_links(link_mbps: u32, bootstrap: &mut Bootstrap) -> Result<()> {
    let (rank, process_ids) = (bootstrap.rank, bootstrap.gather_values(process::id())?);
    // A sysfs lists the interfaces of the namespace in which it was mounted.
    run_command("mount -t sysfs sysfs /sys")?;
    run_command("ip link set lo up")?;
    // 1 ms at the link's rate, and at least one GSO packet.
    let burst_bytes = (u64::from(link_mbps) * 125).max(128 << 10);
    for link_index in 0..LINK_COUNT {
        let (name, peer_pid) = (format!("veth{link_index}"), process_ids[1]);
        if rank == 0 {
            run_command(&format!(
                "ip link add {name} type veth peer name {name} netns {peer_pid}"
            ))?;
        }
        bootstrap.gather_values(())?;
        run_command(&format!("ip address add 198.18.{link_index}.{}/24 dev {name}", rank + 1))?;
        run_command(&format!("ip link set {name} mtu 9000 up"))?;
        run_command(&format!(
            "tc qdisc add dev {name} root tbf rate {link_mbps}mbit burst {burst_bytes} limit 1gb"
        ))?;
        let start_time = Instant::now();
        while fs::read_to_string(format!("/sys/class/net/{name}/operstate"))?.trim() != "up" {
            ensure!(
                start_time.elapsed() < LINK_UP_TIMEOUT,
                "{name} is down after {LINK_UP_TIMEOUT:?}"
            );
            thread::sleep(Duration::from_millis(10));
        }
    }
    Ok(())
}

fn measure_latency(mesh: &Mesh, rank: usize) -> Result<Vec<Metric>> {
    let all_endpoints = [&mesh.senders[..], &mesh.receivers].concat();
    let mut round_trip_seconds = Vec::with_capacity(ROUND_TRIP_COUNT);
    for _ in 0..ROUND_TRIP_COUNT {
        let start_time = Instant::now();
        if rank == 0 {
            mesh.transfer_messages(&all_endpoints, 1)?;
        } else {
            mesh.transfer_messages(&mesh.receivers, 1)?;
            mesh.transfer_messages(&mesh.senders, 1)?;
        }
        round_trip_seconds.push(start_time.elapsed().as_secs_f64());
    }
    Mesh::verify_messages(&mesh.receivers)?;
    let label = format!("one-way latency of {} channels: µs", mesh.senders.len());
    Ok(vec![(label, compute_median(round_trip_seconds) / 2.0 * 1e6)])
}

fn measure_all_to_all(
    mesh: &Mesh,
    bootstrap: &mut Bootstrap,
    initial_descriptor_count: usize,
) -> Result<Vec<Metric>> {
    let all_endpoints = [&mesh.receivers[..], &mesh.senders].concat();
    let ((), first_exchange_seconds) =
        bootstrap.time_phase(|| mesh.transfer_messages(&all_endpoints, 1))?;
    let ((), second_exchange_seconds) =
        bootstrap.time_phase(|| mesh.transfer_messages(&all_endpoints, 1))?;
    let ((), warm_exchange_seconds) = bootstrap.time_phase(|| {
        (0..WARM_EXCHANGE_COUNT).try_for_each(|_| mesh.transfer_messages(&all_endpoints, 1))
    })?;
    Mesh::verify_messages(&mesh.receivers)?;
    let descriptor_counts =
        bootstrap.gather_values(count_descriptors()? - initial_descriptor_count)?;
    let max_descriptor_count = descriptor_counts.into_iter().fold(0, usize::max);
    Ok(vec![
        ("set-up: ms".into(), mesh.connect_seconds * 1e3),
        (
            "set-up and the first all-to-all: ms".into(),
            (mesh.connect_seconds + first_exchange_seconds) * 1e3,
        ),
        ("the second all-to-all: ms".into(), second_exchange_seconds * 1e3),
        (
            "each later all-to-all: ms".into(),
            warm_exchange_seconds * 1e3 / f64::from(WARM_EXCHANGE_COUNT),
        ),
        ("descriptors of a process".into(), max_descriptor_count as f64),
    ])
}

fn measure_ring(
    mesh: &Mesh,
    bootstrap: &mut Bootstrap,
    has_spinning_thread: bool,
) -> Result<Vec<Metric>> {
    if has_spinning_thread {
        thread::spawn(|| {
            loop {
                hint::spin_loop()
            }
        });
    }
    let rank_count = bootstrap.rank_count;
    let mut all_reduce_count = 1;
    // The shorter runs are the warm-up. Every rank gets the same time, and so ends with the others.
    loop {
        let ((), duration_seconds) = bootstrap.time_phase(|| {
            (0..all_reduce_count).try_for_each(|_| run_all_reduce(mesh, rank_count))
        })?;
        if duration_seconds >= MIN_RING_SECONDS {
            Mesh::verify_messages(&mesh.receivers)?;
            return Ok(vec![(
                "an all-reduce: µs".into(),
                duration_seconds / f64::from(all_reduce_count) * 1e6,
            )]);
        }
        all_reduce_count *= 2;
    }
}

/// Rank 0 sends to rank 1.
fn measure_throughput(
    mesh: &Mesh,
    bootstrap: &mut Bootstrap,
    message_bytes: usize,
    link_mbps: u32,
) -> Result<Vec<Metric>> {
    let endpoints = if bootstrap.rank == 0 { &mesh.senders } else { &mesh.receivers };
    let megabits_per_message = (endpoints.len() * message_bytes * 8) as f64 / 1e6;
    let message_count = (THROUGHPUT_SECONDS * f64::from(link_mbps) / megabits_per_message).ceil();
    let transfer_messages = || mesh.transfer_messages(endpoints, message_count as usize);
    // The first transfer lets a transport open its streams and adapt to the links.
    bootstrap.time_phase(transfer_messages)?;
    let ((), duration_seconds) = bootstrap.time_phase(transfer_messages)?;
    Mesh::verify_messages(endpoints)?;
    let label = format!("throughput over {LINK_COUNT} links of {link_mbps} Mb/s: Mb/s");
    Ok(vec![(label, message_count * megabits_per_message / duration_seconds)])
}
