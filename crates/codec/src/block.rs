//! The encoder and the decoder, which apply the steps to a block and record them in its header.

use crate::buffer::{MAX_BLOCK_BYTES, Reader, Scratch, Writer};
use crate::code::Level;
use crate::elements::{ElementWidth, Layout, MAX_PLANE_COUNT, join_elements, split_elements};
use crate::error::DecodeError;
use crate::flags::{Lines, Protocol, remove_flags, restore_flags};
use crate::plane::{PlaneCoder, reserve_raw_planes, write_raw_plane};
use crate::sample::Sample;
use crate::simd::InstructionSet;
use crate::zeros::{ZeroWidth, count_compacted_bytes, remove_zeros, restore_zeros};

/// An encoded block is smaller than its input by more than the input's length over this.
const MIN_SAVING_DIVISOR: usize = 32;

/// The first byte of a block, with 2 bits for each step. A step that was skipped has the value 0.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Header {
    protocol: Option<Protocol>,
    zero_width: Option<ZeroWidth>,
    element_width: Option<ElementWidth>,
}

impl Header {
    fn to_byte(self) -> u8 {
        self.protocol.map_or(0, |protocol| protocol as u8)
            | self.zero_width.map_or(0, |width| width as u8) << 2
            | self.element_width.map_or(0, |width| width as u8) << 4
    }

    fn from_byte(byte: u8) -> Result<Self, DecodeError> {
        use ElementWidth::{Four, One, Two};
        let header = Self {
            protocol: [Protocol::Ll, Protocol::Ll128]
                .into_iter()
                .find(|&protocol| protocol as u8 == byte & 3),
            zero_width: [ZeroWidth::Two, ZeroWidth::Four]
                .into_iter()
                .find(|&width| width as u8 == byte >> 2 & 3),
            element_width: [One, Two, Four].into_iter().find(|&width| width as u8 == byte >> 4),
        };
        if header.to_byte() == byte { Ok(header) } else { Err(DecodeError::InvalidHeader(byte)) }
    }
}

/// Codes the bytes that remain after the flags and zeros are removed.
#[derive(Default)]
struct ElementCoder {
    planes: Scratch,
    plane_coder: PlaneCoder,
}

impl ElementCoder {
    fn write_elements(
        &mut self,
        instruction_set: InstructionSet,
        layout: Option<Layout>,
        input: &[u8],
        level: Level,
        writer: &mut Writer,
    ) -> Option<()> {
        let Some(Layout { width, is_plane_predictable }) = layout else {
            return writer.write_bytes(input);
        };
        let plane_bytes = width.count_plane_bytes(input.len());
        let (elements, remaining_slice) = input.split_at(plane_bytes * width.plane_count());
        if plane_bytes > 0 {
            // The leading raw planes have known offsets, so they are split straight into the output.
            let is_plane_predictable = &is_plane_predictable[..width.plane_count()];
            let raw_plane_count =
                is_plane_predictable.iter().take_while(|&&is_predictable| !is_predictable).count();
            let scratch = &mut self.planes[raw_plane_count * plane_bytes..elements.len()];
            let mut destinations = reserve_raw_planes(raw_plane_count, plane_bytes, writer)?
                .chain(scratch.chunks_exact_mut(plane_bytes));
            let planes = std::array::from_fn(move |_| destinations.next().unwrap_or_default());
            split_elements(instruction_set, width, elements, planes);
            for (plane, &is_predictable) in
                scratch.chunks_exact(plane_bytes).zip(&is_plane_predictable[raw_plane_count..])
            {
                if is_predictable {
                    self.plane_coder.write_plane(instruction_set, plane, level, writer)?;
                } else {
                    write_raw_plane(plane, writer)?;
                }
            }
        }
        writer.write_bytes(remaining_slice)
    }

    fn read_elements(
        &mut self,
        instruction_set: InstructionSet,
        width: Option<ElementWidth>,
        reader: &mut Reader,
        output: &mut [u8],
    ) -> Result<(), DecodeError> {
        let mut remaining_slice = output;
        if let Some(width) = width
            && let plane_bytes @ 1.. = width.count_plane_bytes(remaining_slice.len())
        {
            let elements;
            (elements, remaining_slice) =
                remaining_slice.split_at_mut(plane_bytes * width.plane_count());
            let mut planes: [&[u8]; MAX_PLANE_COUNT] = Default::default();
            let buffers = self.planes[..elements.len()].chunks_exact_mut(plane_bytes);
            for (plane, buffer) in planes.iter_mut().zip(buffers) {
                *plane = self.plane_coder.read_plane(instruction_set, reader, buffer)?;
            }
            join_elements(instruction_set, width, planes, elements);
        }
        remaining_slice.copy_from_slice(reader.read_bytes(remaining_slice.len())?);
        Ok(())
    }
}

/// Compresses blocks. It keeps only scratch memory between them.
#[derive(Default)]
pub struct Encoder {
    pub(crate) instruction_set: InstructionSet,
    payload: Scratch,
    compacted_elements: Scratch,
    element_coder: ElementCoder,
}

impl Encoder {
    /// Detects the CPU's features and allocates 640 KiB. No other method allocates.
    pub fn new() -> Self {
        Self::default()
    }

    /// Compresses `input` to the start of `output`, and returns the compressed length.
    ///
    /// Returns `None`, with unspecified bytes in `output`, if `input` must be sent raw: it would
    /// shrink by 3% or less, exceeds [`MAX_BLOCK_BYTES`], or does not fit `output`. An `output` as
    /// long as `input` always suffices.
    pub fn encode_block(&mut self, input: &[u8], level: Level, output: &mut [u8]) -> Option<usize> {
        if input.len() > MAX_BLOCK_BYTES {
            return None;
        }
        let instruction_set = self.instruction_set;
        let max_bytes = input.len().checked_sub(input.len() / MIN_SAVING_DIVISOR + 1)?;
        let capacity_bytes = max_bytes.min(output.len());
        let mut writer = Writer::new(&mut output[..capacity_bytes]);
        writer.reserve_bytes(1)?;
        let mut header = Header::default();

        let mut remaining_input = input;
        if let Some(lines) = remove_flags(instruction_set, input, &mut self.payload) {
            header.protocol = Some(lines.protocol);
            writer.write_bytes(lines.flag)?;
            remaining_input = lines.payload;
        }

        let mut sample = Sample::new(instruction_set, remaining_input);
        header.zero_width = sample.infer_zero_width(remaining_input);
        if let Some(width) = header.zero_width {
            let compacted_bytes = remove_zeros(
                instruction_set,
                width,
                remaining_input,
                &mut self.compacted_elements,
                &mut writer,
            )?;
            remaining_input = &self.compacted_elements[..compacted_bytes];
            sample = Sample::new(instruction_set, remaining_input);
        }

        let layout = sample.infer_layout();
        header.element_width = layout.map(|layout| layout.width);
        if header == Header::default() {
            return None;
        }
        self.element_coder.write_elements(
            instruction_set,
            layout,
            remaining_input,
            level,
            &mut writer,
        )?;
        writer.overwrite_byte(0, header.to_byte());
        Some(writer.len())
    }
}

/// Decompresses blocks. It keeps only scratch memory between them.
#[derive(Default)]
pub struct Decoder {
    pub(crate) instruction_set: InstructionSet,
    payload: Scratch,
    compacted_elements: Scratch,
    element_coder: ElementCoder,
}

impl Decoder {
    /// Detects the CPU's features and allocates 640 KiB. No other method allocates.
    pub fn new() -> Self {
        Self::default()
    }

    /// Decompresses the whole of `input` into `output`, which must have the original length.
    ///
    /// It takes time linear in the length of `output`, and writes that in no particular order.
    /// After an error, `output` has unspecified bytes. The format has no checksum, so a corrupted
    /// block that is still well-formed decodes to different bytes.
    pub fn decode_block(&mut self, input: &[u8], output: &mut [u8]) -> Result<(), DecodeError> {
        let length_error = DecodeError::InvalidLength(output.len());
        if output.len() > MAX_BLOCK_BYTES {
            return Err(length_error);
        }
        let instruction_set = self.instruction_set;
        let mut reader = Reader::new(input);
        let header = Header::from_byte(reader.read_array::<1>()?[0])?;
        let flag = reader.read_bytes(header.protocol.map_or(0, Protocol::flag_bytes))?;
        let payload = match header.protocol {
            Some(protocol) => {
                &mut self.payload[..protocol.count_data_bytes(output.len()).ok_or(length_error)?]
            }
            None => &mut *output,
        };

        let Header { protocol, zero_width, element_width } = header;
        if let Some(width) = zero_width {
            let zero_map = reader.clone();
            let compacted_bytes =
                count_compacted_bytes(instruction_set, width, payload.len(), &mut reader)?;
            let compacted_elements = &mut self.compacted_elements[..compacted_bytes];
            self.element_coder.read_elements(
                instruction_set,
                element_width,
                &mut reader,
                compacted_elements,
            )?;
            restore_zeros(instruction_set, width, zero_map, &self.compacted_elements, payload)?;
        } else {
            self.element_coder.read_elements(
                instruction_set,
                element_width,
                &mut reader,
                payload,
            )?;
        }
        reader.check_end()?;

        if let Some(protocol) = protocol {
            let payload_bytes = payload.len();
            let lines = Lines { protocol, flag, payload: &self.payload[..payload_bytes] };
            restore_flags(instruction_set, lines, output);
        }
        Ok(())
    }
}
