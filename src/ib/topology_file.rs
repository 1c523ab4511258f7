//! The parts of NCCL's topology file that affect GPUDirect. NCCL gives it precedence over sysfs.

use std::collections::{HashMap, HashSet};
use std::fs;

use roxmltree::{Document, Node};

/// The file that NCCL reads if `NCCL_TOPO_FILE` is unset.
const DEFAULT_PATH: &str = "/var/run/nvidia-topologyd/virtualTopology.xml";

/// The position of a device in the PCI tree.
#[derive(Clone, Debug)]
pub(super) struct PciLocation {
    /// The bus ids of the switches above the device, nearest first.
    pub switches: Vec<String>,
    pub numa_node: Option<String>,
}

#[derive(Default)]
pub(super) struct TopologyFile {
    /// By bus id, in lower case as in sysfs.
    locations: HashMap<String, PciLocation>,
    /// The names of the `net` elements that have a non-zero `gdr` attribute.
    gdr_device_names: HashSet<String>,
}

impl TopologyFile {
    /// Loads `path`, or NCCL's default file. The result is empty if the file cannot be read or parsed;
    /// NCCL itself reports an unreadable file.
    pub fn load_file(path: Option<&str>) -> Self {
        let path = path.unwrap_or(DEFAULT_PATH);
        let Ok(bytes) = fs::read(path) else { return Self::default() };
        Self::parse(&String::from_utf8_lossy(&bytes)).unwrap_or_else(|error| {
            tracing::info!("taking PCI distances from sysfs, as {path} is not XML: {error}");
            Self::default()
        })
    }

    /// Falls back to function 0 of `bus_id`, by which NCCL identifies every function of a NIC.
    pub fn find_location(&self, bus_id: &str) -> Option<&PciLocation> {
        self.locations.get(bus_id).or_else(|| {
            let (device_id, _function) = bus_id.rsplit_once('.')?;
            self.locations.get(&format!("{device_id}.0"))
        })
    }

    pub fn has_gdr_attribute(&self, device_name: &str) -> bool {
        self.gdr_device_names.contains(device_name)
    }

    fn parse(xml: &str) -> Result<Self, roxmltree::Error> {
        let mut topology_file = Self::default();
        for node in Document::parse(xml)?.descendants() {
            if let Some(bus_id) = get_bus_id(node) {
                let cpu_node = node.ancestors().find(|ancestor| ancestor.has_tag_name("cpu"));
                let location = PciLocation {
                    switches: node.ancestors().skip(1).filter_map(get_bus_id).collect(),
                    numa_node: cpu_node
                        .and_then(|cpu_node| cpu_node.attribute("numaid"))
                        .map(String::from),
                };
                topology_file.locations.insert(bus_id, location);
            } else if node.has_tag_name("net")
                && node.attribute("gdr").is_some_and(|gdr| gdr != "0")
            {
                topology_file.gdr_device_names.extend(node.attribute("name").map(String::from));
            }
        }
        Ok(topology_file)
    }
}

fn get_bus_id(node: Node<'_, '_>) -> Option<String> {
    node.attribute("busid").filter(|_| node.has_tag_name("pci")).map(str::to_ascii_lowercase)
}
