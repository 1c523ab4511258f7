//! The values of `NCCL_NET_GDR_LEVEL`.

/// NCCL's type of the PCI path between a GPU and a NIC, ordered by increasing distance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GdrLevel {
    /// Shorter than the path to any NIC. As a setting, it disables GPUDirect.
    Loc,
    /// Through one PCIe switch.
    Pix,
    /// Through several PCIe switches and no CPU.
    Pxb,
    /// Through a CPU that has a coherent (C2C) link to the GPU, as on Grace.
    P2c,
    /// Through one CPU's PCIe host bridge.
    Phb,
    /// Across NUMA nodes.
    Sys,
}

impl GdrLevel {
    /// Parses a level's name or number. Returns `None` for other text, which NCCL treats as unset.
    pub fn parse(text: &str) -> Option<Self> {
        match text {
            "LOC" | "NVL" | "NVB" | "C2C" | "0" => Some(Self::Loc),
            "PIX" | "1" => Some(Self::Pix),
            "PXB" | "2" => Some(Self::Pxb),
            "P2C" | "PXN" => Some(Self::P2c),
            "PHB" | "3" => Some(Self::Phb),
            _ => (text == "SYS" || text.parse::<u64>().is_ok()).then_some(Self::Sys),
        }
    }
}
