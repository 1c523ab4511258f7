//! A scalar decoder that follows `docs/compression.md` and shares no code with the crate.

struct FieldReader<'a>(&'a [u8]);

impl<'a> FieldReader<'a> {
    fn read_bytes(&mut self, length_bytes: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length_bytes)
    }

    fn read_integer(&mut self, length_bytes: usize) -> Option<usize> {
        let bytes = self.read_bytes(length_bytes)?;
        Some(bytes.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
    }

    /// Returns the codes of whole groups, including those that pad the last group.
    fn read_codes(&mut self, code_count: usize, bits: usize) -> Option<Vec<u8>> {
        let mut codes = vec![0; code_count.next_multiple_of(32)];
        for group in codes.chunks_mut(32) {
            for bit_index in 0..bits {
                let mask = self.read_integer(4)?;
                for (lane, code) in group.iter_mut().enumerate() {
                    *code |= ((mask >> lane & 1) << bit_index) as u8;
                }
            }
        }
        Some(codes)
    }

    fn read_ranks(&mut self, rank_count: usize, stage_count: usize) -> Option<Vec<u8>> {
        if stage_count == 0 {
            return Some(self.read_bytes(rank_count)?.to_vec());
        }
        let header = self.read_integer(3)?;
        let (bits, escape_count) = (header % 4 + 1, header / 4);
        let mut ranks = self.read_codes(rank_count, bits)?;
        let escaped_ranks: Vec<_> =
            ranks.iter_mut().filter(|code| **code == (1 << bits) - 1).collect();
        if escape_count > rank_count || escape_count != escaped_ranks.len() {
            return None;
        }
        for (rank, excess) in
            escaped_ranks.into_iter().zip(self.read_ranks(escape_count, stage_count - 1)?)
        {
            *rank = rank.wrapping_add(excess);
        }
        ranks.truncate(rank_count);
        Some(ranks)
    }

    fn read_plane(&mut self, length_bytes: usize) -> Option<Vec<u8>> {
        let (stage_count, low_bit_count) = match self.read_integer(1)? {
            0 => return Some(self.read_bytes(length_bytes)?.to_vec()),
            0x20 => return Some(self.read_bytes(1)?.repeat(length_bytes)),
            header @ 0x01..=0x08 => (header, 0),
            header @ 0x11..=0x18 => (header - 0x10, 3),
            _ => return None,
        };
        let top_symbol = self.read_bytes(1)?[0];
        let indices = self.read_integer(8)?;
        let low_bits = self.read_codes(length_bytes, low_bit_count)?;
        let ranks = self.read_ranks(length_bytes, stage_count)?;
        let decode_byte = |(rank, low_bits): (u8, u8)| {
            let index = if rank < 16 { (indices >> (4 * rank) & 15) as u8 } else { rank };
            let is_fixed = index == 0 || index == top_symbol;
            let symbol = if is_fixed { index } else { top_symbol.wrapping_sub(index) };
            symbol << low_bit_count | low_bits
        };
        Some(ranks.into_iter().zip(low_bits).map(decode_byte).collect())
    }

    fn read_elements(&mut self, length_bytes: usize, width: usize) -> Option<Vec<u8>> {
        let element_count = length_bytes.checked_div(width * 32).unwrap_or(0) * 32;
        let plane_count = if element_count > 0 { width } else { 0 };
        let planes: Vec<_> =
            (0..plane_count).map(|_| self.read_plane(element_count)).collect::<Option<_>>()?;
        let mut output = Vec::new();
        for index in 0..element_count {
            let mut element: Vec<u8> = planes.iter().map(|plane| plane[index]).collect();
            match &mut element[..] {
                [.., low_byte, high_byte] => {
                    (*low_byte, *high_byte) =
                        (*low_byte & 0x7f | *high_byte << 7, *low_byte & 0x80 | *high_byte >> 1)
                }
                bytes => bytes[0] = bytes[0].rotate_right(1),
            }
            output.extend(element);
        }
        output.extend(self.read_bytes(length_bytes - output.len())?);
        Some(output)
    }

    /// Returns whether each element is stored.
    fn read_zero_map(&mut self, group_count: usize) -> Option<Vec<bool>> {
        let mut is_stored = Vec::new();
        while is_stored.len() < group_count * 32 {
            let run_header = self.read_integer(1)?;
            for _ in 0..=run_header % 64 {
                let mask = match run_header / 64 {
                    0 => 0,
                    1 => usize::MAX,
                    2 => self.read_integer(4)?,
                    _ => return None,
                };
                is_stored.extend((0..32).map(|lane| mask >> lane & 1 == 1));
            }
        }
        (is_stored.len() == group_count * 32).then_some(is_stored)
    }
}

/// Returns the decoded block, or `None` if it is malformed.
pub fn decode_block(input: &[u8], decoded_bytes: usize) -> Option<Vec<u8>> {
    let mut reader = FieldReader(input);
    let header = reader.read_integer(1)?;
    let (data_bytes, flag_bytes) = *[(1, 0), (4, 4), (120, 8)].get(header & 3)?;
    let zero_width = *[0, 2, 4].get(header >> 2 & 3)?;
    let element_width = *[0, 1, 2, 4].get(header >> 4)?;
    if decoded_bytes > 128 << 10 || !decoded_bytes.is_multiple_of(data_bytes + flag_bytes) {
        return None;
    }
    let flag = reader.read_bytes(flag_bytes)?;
    let payload_bytes = decoded_bytes / (data_bytes + flag_bytes) * data_bytes;
    let is_stored =
        reader.read_zero_map(payload_bytes.checked_div(zero_width * 32).unwrap_or(0))?;
    let zero_bytes = is_stored.iter().filter(|&&is_stored| !is_stored).count() * zero_width;
    let mut compacted_elements =
        reader.read_elements(payload_bytes - zero_bytes, element_width)?.into_iter();
    let mut payload = Vec::new();
    for is_stored in is_stored {
        for _ in 0..zero_width {
            payload.push(if is_stored { compacted_elements.next()? } else { 0 });
        }
    }
    payload.extend(compacted_elements);
    let lines = payload.chunks(data_bytes).flat_map(|line| line.iter().chain(flag));
    reader.0.is_empty().then(|| lines.copied().collect())
}
