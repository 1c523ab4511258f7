//! The entry point through which `rustnet bench` reads the statistics of the library it has loaded.

use crate::plugin::get_plugin;
use crate::stats::TransportUsage;

#[unsafe(no_mangle)]
extern "C" fn rustnet_get_transport_usage_1() -> TransportUsage {
    let mut usage = TransportUsage::default();
    super::guard_ffi_call(|| {
        if let Ok(plugin) = get_plugin() {
            usage = plugin.stats.links().get_transport_usage();
        }
        Ok(())
    });
    usage
}
