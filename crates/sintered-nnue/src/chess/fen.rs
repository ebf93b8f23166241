//! Reading and writing a board in Forsyth–Edwards notation (FEN), with the castling rights of X-FEN for Chess960.

use std::fmt::{self, Write};
use std::str::FromStr;

use sintered::{Error, Result};

use super::Board;
use super::attacks::{Squares, bit, home_rank, square_name};
use crate::error::ensure;

/// The letter of each piece's code.
const LETTERS: &[u8; 14] = b"PNBRQK..pnbrqk";

impl FromStr for Board {
    type Err = Error;

    fn from_str(fen: &str) -> Result<Self> {
        Self::from_fen(fen).map_err(|cause| Error::other(format!("{:?} is not a FEN: {cause}", fen.trim())))
    }
}

impl Board {
    pub(crate) fn from_fen(fen: &str) -> Result<Self, String> {
        let mut fields = fen.split_whitespace();
        let codes = placement(fields.next().ok_or("the board is missing")?)?;
        let black = match fields.next().ok_or("the side to move is missing")? {
            "w" | "W" => false,
            "b" | "B" => true,
            other => return Err(format!("the side to move is {other:?}, not w or b")),
        };
        let board = Self::new((0..).zip(codes).filter_map(|(square, code)| Some((square, code?))), black)?;
        let rooks = board.castling_rooks(fields.next().unwrap_or("-"))?;
        let en_passant = match fields.next().unwrap_or("-") {
            "-" => None,
            name => match *name.as_bytes() {
                [file @ b'a'..=b'h', rank @ (b'3' | b'6')] => Some(8 * (rank - b'1') + file - b'a'),
                _ => return Err(format!("{name:?} is not an en-passant square")),
            },
        };
        let mut counter = |name: &str, default: u16| match fields.next() {
            Some(text) => text.parse().map_err(|_| format!("the {name} is {text:?}, not a number from 0 to 65535")),
            None => Ok(default),
        };
        let (clock, number) = (counter("halfmove clock", 0)?, counter("move number", 1)?);
        if let Some(extra) = fields.next() {
            return Err(format!("{extra:?} follows the move number"));
        }
        Ok(board.with_rights(rooks, en_passant).with_move_number(clock, number))
    }

    /// `K` and `Q` name the outermost rook of a wing, and a file's letter names the rook on it.
    fn castling_rooks(&self, field: &str) -> Result<u64, String> {
        let mut rooks = 0;
        for letter in field.chars().filter(|&letter| letter != '-') {
            let black = letter.is_lowercase();
            let [long, short] = self.outermost_rooks(black, home_rank(black));
            let rook = match letter.to_ascii_lowercase() {
                'k' => short,
                'q' => long,
                file @ 'a'..='h' => Some(56 * u8::from(black) + (file as u8 - b'a')),
                _ => return Err(format!("{field:?} is not a set of castling rights")),
            };
            rooks |= rook.map_or(0, bit);
        }
        Ok(rooks)
    }

    fn write_placement(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for rank in (0..8).rev() {
            let (mut unwritten, rank_end) = (8 * rank, 8 * rank + 8);
            for square in Squares(self.occupied() & (0xff << (8 * rank))) {
                if square > unwritten {
                    write!(f, "{}", square - unwritten)?;
                }
                f.write_char(LETTERS[usize::from(self.code(square))].into())?;
                unwritten = square + 1;
            }
            if unwritten < rank_end {
                write!(f, "{}", rank_end - unwritten)?;
            }
            if rank > 0 {
                f.write_char('/')?;
            }
        }
        Ok(())
    }

    fn write_castling(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.castling == 0 {
            return f.write_char('-');
        }
        for black in [false, true] {
            let [outermost_long, outermost_short] = self.outermost_rooks(black, home_rank(black));
            let [long, short] = self.outermost_rooks(black, self.castling);
            for rook in [short, long].into_iter().flatten() {
                let letter = match Some(rook) {
                    rook if rook == outermost_short => 'K',
                    rook if rook == outermost_long => 'Q',
                    _ => char::from(b'A' + rook % 8),
                };
                f.write_char(if black { letter.to_ascii_lowercase() } else { letter })?;
            }
        }
        Ok(())
    }
}

/// The code of the piece on each square, from the first field.
fn placement(field: &str) -> Result<[Option<u8>; 64], String> {
    let ranks = field.split('/').count();
    ensure!(ranks == 8, "the board has {ranks} ranks, not 8");
    let mut codes = [None; 64];
    for (rank, letters) in (0..8).rev().zip(field.split('/')) {
        let mut file = 0;
        for letter in letters.chars() {
            if let Some(empty @ 1..=8) = letter.to_digit(10) {
                file += empty as usize;
                continue;
            }
            let code = LETTERS.iter().position(|&known| known != b'.' && char::from(known) == letter);
            ensure!(code.is_some(), "{letter:?} is not a piece");
            if file < 8 {
                codes[8 * rank + file] = code.map(|code| code as u8);
            }
            file += 1;
        }
        ensure!(file == 8, "rank {} has {file} squares, not 8", rank + 1);
    }
    Ok(codes)
}

impl fmt::Display for Board {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_placement(f)?;
        f.write_str(if self.black { " b " } else { " w " })?;
        self.write_castling(f)?;
        let en_passant = self.en_passant.map(square_name);
        write!(f, " {} {} {}", en_passant.as_deref().unwrap_or("-"), self.clock, self.move_number())
    }
}

impl fmt::Debug for Board {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Board({self})")
    }
}
