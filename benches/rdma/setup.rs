//! The time and memory that connection setup and memory registration take.

use std::fs;

use anyhow::{Context, Result};
use rustnet_host::{Buffer, NetContext, RegisteredBuffer};

use crate::transport::{Connection, POLLER, RECEIVER, SENDER, TransportUnderTest};
use crate::{Comparison, compute_median, measure_seconds, print_single_sample};

const REGISTRATION_COUNT: usize = 10_000;
const CACHE_HIT_SAMPLE_COUNT: usize = 1000;

/// Reads a field of `/proc/self/status` whose unit is KiB. `field` includes the colon.
fn read_status_kib(field: &str) -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let field_value =
        status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    Ok(field_value.with_context(|| format!("/proc/self/status has no field {field:?}"))?.parse()?)
}

/// Prints the cost of setting up and of closing `connection_count` connections. Those of every
/// round stay open until the last round, so that none reuses the memory of another.
pub fn compare_connections(comparison: &Comparison, connection_count: usize) -> Result<()> {
    let labels = [
        &format!("setting up {connection_count} connections: ms"),
        "pinned memory per connection, both ends: KiB",
        "resident memory per connection, both ends: KiB",
    ];
    let mut transport_states = comparison
        .map_transports(|transport| Ok((transport, transport.open_connections(1, 4096)?)))?;
    comparison.compare_metrics(labels, &mut transport_states, |(transport, connections)| {
        let initial_pinned_kib = read_status_kib("VmPin:")?;
        let initial_resident_kib = read_status_kib("VmRSS:")?;
        let (comm_pairs, duration_seconds) =
            measure_seconds(|| transport.connect_comms(connection_count));
        let buffers = connections[0].buffers.map(|registered_buffer| registered_buffer.buffer);
        for comms in comm_pairs? {
            let connection = transport.register_buffers(comms, buffers)?;
            transfer_message(&transport.net, &connection)?;
            connections.push(connection);
        }
        Ok([
            duration_seconds * 1e3,
            (read_status_kib("VmPin:")? - initial_pinned_kib) / connection_count as f64,
            (read_status_kib("VmRSS:")? - initial_resident_kib) / connection_count as f64,
        ])
    })?;
    let label = format!("closing {connection_count} connections: ms");
    comparison.compare_metrics([&label], &mut transport_states, |(transport, connections)| {
        let batch = connections.split_off(connections.len() - connection_count);
        let (close_result, duration_seconds) =
            measure_seconds(|| transport.close_connections(&batch));
        close_result.map(|()| [duration_seconds * 1e3])
    })?;
    transport_states
        .iter()
        .try_for_each(|(transport, connections)| transport.close_connections(connections))
}

fn transfer_message(net: &NetContext, Connection { comms, buffers }: &Connection) -> Result<()> {
    let recv_request =
        POLLER.poll_until("irecv", || net.irecv(comms[RECEIVER], &[(buffers[RECEIVER], 0)]))?;
    let send_request =
        POLLER.poll_until("isend", || net.isend(comms[SENDER], buffers[SENDER], 0))?;
    POLLER.wait_for_request(net, send_request)?;
    POLLER.wait_for_request(net, recv_request)?;
    Ok(())
}

/// Prints the cost of registering pages, and of an MR cache hit among them.
pub fn compare_registration(comparison: &Comparison) -> Result<()> {
    let mut caches = comparison.map_transports(PopulatedMrCache::new)?;
    let registration_ms = caches.each_ref().map(|cache| cache.registration_seconds * 1e3);
    print_single_sample("10,000 registrations of a page: ms", registration_ms);
    comparison.compare_metrics(["MR cache hit and deregistration: ns"], &mut caches, |cache| {
        let samples = (0..CACHE_HIT_SAMPLE_COUNT).map(|_| cache.measure_cache_hit());
        Ok([compute_median(samples.collect::<Result<Vec<_>>>()?) * 1e9])
    })?;
    caches.into_iter().try_for_each(PopulatedMrCache::close_comms)
}

/// A receive comm with [`REGISTRATION_COUNT`] pages, which were registered in random order.
struct PopulatedMrCache<'a> {
    transport: &'a TransportUnderTest,
    connection: Connection,
    pages: Vec<RegisteredBuffer>,
    registration_seconds: f64,
}

impl<'a> PopulatedMrCache<'a> {
    fn new(transport: &'a TransportUnderTest) -> Result<Self> {
        let page_bytes = rustix::param::page_size();
        let connection = transport.open_connections(1, page_bytes)?.remove(0);
        let pool = transport.allocate_buffer(REGISTRATION_COUNT * page_bytes)?;
        let slice_page = |index| pool.slice(index * page_bytes, page_bytes);
        let mut pages = Vec::from_iter((0..REGISTRATION_COUNT).map(slice_page));
        fastrand::Rng::with_seed(1).shuffle(&mut pages);
        let register_page = |page: &Buffer| transport.net.reg_mr(connection.comms[RECEIVER], *page);
        let (pages, registration_seconds) =
            measure_seconds(|| pages.iter().map(register_page).collect::<Result<_, _>>());
        Ok(Self { transport, connection, pages: pages?, registration_seconds })
    }

    /// Returns the seconds for `regMr` and `deregMr` of a random page that is already registered.
    fn measure_cache_hit(&self) -> Result<f64> {
        let (net, comm) = (&self.transport.net, self.connection.comms[RECEIVER]);
        let buffer = self.pages[fastrand::usize(..REGISTRATION_COUNT)].buffer;
        let (registration_result, duration_seconds) =
            measure_seconds(|| net.dereg_mr(comm, net.reg_mr(comm, buffer)?));
        registration_result?;
        Ok(duration_seconds)
    }

    fn close_comms(self) -> Result<()> {
        let comm = self.connection.comms[RECEIVER];
        self.pages.iter().try_for_each(|page| self.transport.net.dereg_mr(comm, *page))?;
        self.transport.close_connections(&[self.connection])
    }
}
