//! Seeded games between two copies of a shallow search.

use std::ops::Range;
use std::thread;

use cozy_chess::{Color, GameStatus, Piece};
use sintered::Result;

use crate::GameResult;
use crate::chess::{Board, Position};
use crate::formats::{FileEntry, Filter};

const OPENING_PLIES: usize = 8;
const MAX_PLIES: usize = 300;
/// A side that is this far ahead has won.
const DECISIVE: i32 = 1500;
const MATE: i32 = 30_000;
/// How many captures in a row the search follows.
const QUIESCENCE_DEPTH: u32 = 4;
/// How many games a thread plays before they are shown, which bounds the memory.
const GAMES_PER_THREAD: usize = 64;
const PIECE_VALUES: [i32; 6] = [100, 310, 330, 500, 950, 0];

/// Games to try the trainer on. They teach material and simple placement, and make no strong network.
///
/// Each starts with eight random plies. Then a search of one ply and the captures after it scores each position and
/// picks the move, except that one move in sixteen is random. A game depends only on the seed and its own number.
#[derive(Clone, Copy, Debug)]
pub struct SelfPlay {
    games: usize,
    seed: u64,
}

/// The start, and each move with the score of the position before it. The outcome is the first mover's.
struct Game {
    start: Board,
    moves: Vec<(cozy_chess::Move, i16)>,
    outcome: GameResult,
}

impl Game {
    fn replay(self, visit: &mut dyn FnMut(&FileEntry<'_>) -> Result<()>) -> Result<()> {
        let Self { start: mut board, moves, mut outcome } = self;
        for (played, score) in moves {
            let promotion_number = played.promotion.map_or(0, |piece| piece as u8 - 1);
            let played = board.move_between(played.from as u8, played.to as u8, promotion_number);
            visit(&FileEntry::played(&board, Some(played), score, outcome))?;
            board = board.after(played).map_err(sintered::Error::other)?;
            outcome = outcome.flipped();
        }
        Ok(())
    }
}

impl SelfPlay {
    /// This many games, of about a hundred positions each.
    pub fn new(games: usize, seed: u64) -> Self {
        Self { games, seed }
    }

    /// Plays the games on every core, and shows `visit` their positions in order.
    ///
    /// # Errors
    /// The first that `visit` returns.
    pub fn for_each(&self, mut visit: impl FnMut(&FileEntry<'_>) -> Result<()>) -> Result<()> {
        let games_per_round = GAMES_PER_THREAD * sintered::num_threads();
        for first in (0..self.games).step_by(games_per_round) {
            let end = self.games.min(first.saturating_add(games_per_round));
            for game in self.play_in_parallel(first..end) {
                game.replay(&mut visit)?;
            }
        }
        Ok(())
    }

    /// The positions that `filter` keeps.
    pub fn positions(&self, filter: &Filter) -> Result<Vec<Position>> {
        let mut positions = Vec::new();
        self.for_each(|entry| {
            positions.extend(filter.keeps(entry).then(|| entry.position()));
            Ok(())
        })?;
        Ok(positions)
    }

    fn play_in_parallel(&self, numbers: Range<usize>) -> Vec<Game> {
        thread::scope(|scope| {
            let mut players = Vec::new();
            for first in numbers.clone().step_by(GAMES_PER_THREAD) {
                let own_numbers = (first..numbers.end).take(GAMES_PER_THREAD);
                players.push(scope.spawn(move || Vec::from_iter(own_numbers.map(|number| self.play(number)))));
            }
            players.into_iter().flat_map(|player| player.join().expect("a game does not panic")).collect()
        })
    }

    fn play(&self, number: usize) -> Game {
        let mut random = crate::random::fast_generator(self.seed, number as u64);
        let mut board = opening(&mut random);
        let start = board.to_string().parse().expect("the move generator prints valid FENs");
        let (mut moves, mut seen) = (Vec::new(), Vec::new());
        let final_movers_outcome = loop {
            let is_third_repetition = seen.iter().filter(|&&hash| hash == board.hash()).count() >= 2;
            let has_only_kings = board.occupied().len() == 2;
            match board.status() {
                GameStatus::Won => break GameResult::Loss,
                GameStatus::Drawn => break GameResult::Draw,
                _ if is_third_repetition || has_only_kings || moves.len() == MAX_PLIES => break GameResult::Draw,
                GameStatus::Ongoing => {}
            }
            let mut legal = legal_moves(&board);
            crate::random::shuffle(&mut random, &mut legal);
            let (best, score) = search(&board, &legal);
            if score.abs() >= DECISIVE && !moves.is_empty() {
                break if score > 0 { GameResult::Win } else { GameResult::Loss };
            }
            // A random move that captures would hide from the filters that the position is not quiet.
            let plays_at_random = random.u8(..16) == 0 && !board.occupied().has(best.to);
            let played = if plays_at_random { legal[0] } else { best };
            moves.push((played, score as i16));
            seen.push(board.hash());
            board.play_unchecked(played);
        };
        let outcome = if moves.len().is_multiple_of(2) { final_movers_outcome } else { final_movers_outcome.flipped() };
        Game { start, moves, outcome }
    }
}

/// The board after some random plies. It starts again if those end the game.
fn opening(random: &mut fastrand::Rng) -> cozy_chess::Board {
    let (mut board, mut plies) = (cozy_chess::Board::startpos(), 0);
    loop {
        let legal = legal_moves(&board);
        if legal.is_empty() {
            (board, plies) = (cozy_chess::Board::startpos(), 0);
        } else if plies == OPENING_PLIES {
            return board;
        } else {
            board.play_unchecked(legal[random.u32(..legal.len() as u32) as usize]);
            plies += 1;
        }
    }
}

fn legal_moves(board: &cozy_chess::Board) -> Vec<cozy_chess::Move> {
    let mut moves = Vec::with_capacity(48);
    board.generate_moves(|some| {
        moves.extend(some);
        false
    });
    moves
}

fn after(board: &cozy_chess::Board, played: cozy_chess::Move) -> cozy_chess::Board {
    let mut next = board.clone();
    next.play_unchecked(played);
    next
}

/// The first of the best moves, and its score.
fn search(board: &cozy_chess::Board, legal: &[cozy_chess::Move]) -> (cozy_chess::Move, i32) {
    legal.iter().fold((legal[0], -MATE), |(best, alpha), &played| {
        let score = -quiescence_search(&after(board, played), -MATE, -alpha, QUIESCENCE_DEPTH);
        if score > alpha { (played, score) } else { (best, alpha) }
    })
}

/// The score once the captures have been played out, by alpha-beta search. The most valuable victim is tried first,
/// with the least valuable attacker (MVV-LVA).
fn quiescence_search(board: &cozy_chess::Board, alpha: i32, beta: i32, depth: u32) -> i32 {
    if !board.checkers().is_empty() && board.status() == GameStatus::Won {
        return -MATE;
    }
    let mut best = evaluate(board);
    if best >= beta || depth == 0 {
        return best;
    }
    let (mut captures, theirs) = (Vec::new(), board.colors(!board.side_to_move()));
    board.generate_moves(|mut some| {
        some.to &= theirs;
        captures.extend(some);
        false
    });
    captures.sort_by_key(|capture| (std::cmp::Reverse(board.piece_on(capture.to)), board.piece_on(capture.from)));
    for capture in captures {
        best = best.max(-quiescence_search(&after(board, capture), -beta, -alpha.max(best), depth - 1));
        if best >= beta {
            break;
        }
    }
    best
}

/// Material, advanced pawns, central pieces, and a king that stays at home until the ending.
fn evaluate(board: &cozy_chess::Board) -> i32 {
    let ending = board.occupied().len() <= 14;
    let worth = |side: Color| {
        let mut sum = 0;
        for piece in Piece::ALL {
            for square in board.colored_pieces(side, piece) {
                let (file, rank) = (square.file() as i32, square.rank().relative_to(side) as i32);
                let central = file.min(7 - file) + rank.min(7 - rank);
                let placement = match piece {
                    Piece::Pawn => 2 * rank * rank + 2 * central,
                    Piece::Knight => 10 * central,
                    Piece::Bishop => 6 * central,
                    Piece::Rook | Piece::Queen => 2 * central,
                    Piece::King if ending => 8 * central,
                    Piece::King => -20 * rank - 6 * central,
                };
                sum += PIECE_VALUES[piece as usize] + placement;
            }
        }
        sum
    };
    worth(board.side_to_move()) - worth(!board.side_to_move())
}
