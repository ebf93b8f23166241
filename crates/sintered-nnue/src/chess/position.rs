//! The 32 bytes that a network is trained on: pieces, score and outcome, all as the mover sees them.

use super::attacks::{Squares, bit};
use super::{Board, PieceKind};
use crate::{GameResult, Sample};

/// A piece of a [`Position`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// The kind, plus 8 for the opponent's.
    pub(super) code: u8,
    square: u8,
}

impl Piece {
    /// What it is.
    #[inline]
    pub fn kind(self) -> PieceKind {
        PieceKind::of(self.code)
    }

    /// Whether it belongs to the side that is not to move.
    #[inline]
    pub fn is_opponents(self) -> bool {
        self.code >= 8
    }

    /// Its square, with the mover's home rank as the first.
    #[inline]
    pub fn square(self) -> usize {
        self.square.into()
    }
}

/// A labelled position, turned so that the mover plays up the board. It is a record of bulletformat.
///
/// It has one king a side, at most 32 pieces, and no pawn on an end rank.
///
/// ```
/// use sintered_nnue::chess::Position;
/// use sintered_nnue::{GameResult, Sample};
///
/// // Text is from White's side, and here Black is to move.
/// let position: Position = "4k3/8/8/8/8/8/4P3/4K3 b - - 0 1 | 150 | 1.0".parse()?;
/// assert_eq!((position.score(), position.outcome()), (-150.0, GameResult::Loss));
/// assert_eq!(position.to_string(), "4k3/4p3/8/8/8/8/8/4K3 w - - 0 1 | -150 | 0.0");
/// # Ok::<(), sintered::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Position {
    occupied: u64,
    /// Four bits (a nibble) for each occupied square, in ascending order: the kind, plus 8 for the opponent's.
    codes: [u64; 2],
    /// The last eight bytes: two of score, the outcome, the square of each king, and three that are spare. They are one
    /// word because that is copied far faster than fields of one or two bytes.
    tail: u64,
}

/// A nibble for each square of `occupied`, of which there are at most 32, low nibble first.
#[inline]
pub(crate) fn pack(occupied: u64, code: impl Fn(u8) -> u8) -> [u8; 16] {
    let mut halves = [0u64; 2];
    for (i, square) in Squares(occupied).enumerate() {
        halves[i / 16 % 2] |= u64::from(code(square)) << (4 * (i % 16));
    }
    (u128::from(halves[0]) | u128::from(halves[1]) << 64).to_le_bytes()
}

/// The squares of `occupied` with their nibbles.
#[inline]
pub(crate) fn unpack(occupied: u64, codes: [u8; 16]) -> impl Iterator<Item = (u8, u8)> {
    let mut rest = u128::from_le_bytes(codes);
    Squares(occupied).map(move |square| {
        let code = rest as u8 & 15;
        rest >>= 4;
        (square, code)
    })
}

impl Position {
    /// The board as its mover sees it, with a score and an outcome that are the mover's too.
    pub fn new(board: &Board, score: i16, outcome: GameResult) -> Self {
        let black = board.black_to_move();
        // For Black, `^ 56` reverses the ranks of a square and `^ 8` swaps the side of a code.
        let (flip, swap) = if black { (56, 8) } else { (0, 0) };
        let occupied = if black { board.occupied().swap_bytes() } else { board.occupied() };
        let codes = pack(occupied, |square| board.code(square ^ flip) ^ swap);
        let [score_low, score_high] = score.to_le_bytes();
        let movers_king = board.king(black) ^ flip;
        let opponents_king = board.king(!black) ^ flip ^ 56;
        let tail = u64::from_le_bytes([score_low, score_high, outcome as u8, movers_king, opponents_king, 0, 0, 0]);
        Self { occupied, codes: words(&codes), tail }
    }

    /// Its pieces, by ascending square.
    #[inline]
    pub fn pieces(&self) -> impl Iterator<Item = Piece> + use<> {
        unpack(self.occupied, self.nibbles().to_le_bytes()).map(|(square, code)| Piece { code, square })
    }

    /// How many pieces there are, with the kings.
    #[inline]
    pub fn piece_count(&self) -> usize {
        self.occupied.count_ones() as usize
    }

    /// The squares of the mover's king and of the opponent's, each as its owner sees it.
    #[inline]
    pub fn kings(&self) -> [usize; 2] {
        [24, 32].map(|shift| (self.tail >> shift) as usize % 64)
    }

    /// The record's last three bytes, which the format leaves to its users.
    pub fn spare(&self) -> [u8; 3] {
        let [.., a, b, c] = self.tail.to_le_bytes();
        [a, b, c]
    }

    /// A board with the mover as White, and no right to castle or to capture en passant.
    pub fn board(&self) -> Board {
        Board::unchecked(unpack(self.occupied, self.nibbles().to_le_bytes()), false)
    }

    #[inline]
    pub(crate) fn centipawns(&self) -> i16 {
        self.tail as i16
    }

    #[inline]
    fn nibbles(&self) -> u128 {
        u128::from(self.codes[0]) | u128::from(self.codes[1]) << 64
    }

    /// Reads a record of bulletformat.
    #[inline(always)]
    pub(crate) fn decode(bytes: &[u8; 32]) -> Result<Self, &'static str> {
        let [occupied, low, high, tail] = words(bytes);
        let position = Self { occupied, codes: [low, high], tail };
        position.fault().map_or(Ok(position), Err)
    }

    /// What is wrong with it, if anything. Every record of every pass comes through here, so all the nibbles are
    /// checked at once, as sets of pieces that have a bit at the bottom of each member's nibble.
    #[inline(always)]
    fn fault(&self) -> Option<&'static str> {
        let [_, _, outcome, movers_king, opponents_king, ..] = self.tail.to_le_bytes();
        let (occupied, count) = (self.occupied, self.piece_count());
        if !(2..=32).contains(&count) {
            return Some("it has fewer than 2 or more than 32 pieces");
        }
        let all_pieces = FIRST_PIECES[count];
        let with_bit = |bit: u32| (self.nibbles() >> bit) & all_pieces;
        let (ones, twos, fours) = (with_bit(0), with_bit(1), with_bit(2));
        let opponents = with_bit(3);
        // A king is kind 5 and a pawn is kind 0.
        let kings = ones & fours;
        let pawns = all_pieces & !(ones | twos | fours);

        let pieces_before = |square: u8| (occupied & (bit(square) - 1)).count_ones() as usize;
        let is_one_piece_at = |pieces: u128, square: u8| {
            square < 64 && occupied & bit(square) != 0 && pieces == 1 << (4 * pieces_before(square))
        };
        let on_end_ranks = FIRST_PIECES[pieces_before(8)] | !FIRST_PIECES[pieces_before(56)];
        if twos & fours != 0 {
            Some("a piece is of kind 6 or 7, but the kinds go from 0 to 5")
        } else if !is_one_piece_at(kings & !opponents, movers_king) {
            Some("the mover must have one king, on the square that the record names")
        } else if !is_one_piece_at(kings & opponents, opponents_king ^ 56) {
            Some("the opponent must have one king, on the square that the record names")
        } else if pawns & on_end_ranks != 0 {
            Some("a pawn is on the first or last rank")
        } else if outcome > 2 {
            Some("the result is not 0, 1 or 2")
        } else {
            None
        }
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.extend([self.occupied, self.codes[0], self.codes[1], self.tail].map(u64::to_le_bytes).as_flattened());
    }
}

/// For each count, the set of that many first pieces: the lowest bit of each of their nibbles.
static FIRST_PIECES: [u128; 33] = {
    let (mut masks, mut count) = ([0; 33], 1);
    while count <= 32 {
        masks[count] = masks[count - 1] << 4 | 1;
        count += 1;
    }
    masks
};

#[inline(always)]
fn words<const N: usize>(bytes: &[u8]) -> [u64; N] {
    std::array::from_fn(|i| u64::from_le_bytes(bytes.as_chunks().0[i]))
}

impl Sample for Position {
    #[inline]
    fn score(&self) -> f32 {
        self.centipawns().into()
    }

    #[inline]
    fn outcome(&self) -> GameResult {
        GameResult::from_byte((self.tail >> 16) as u8).unwrap_or(GameResult::Win)
    }
}
