//! Seeded games between two copies of a shallow search.

use std::thread;

use cozy_chess::{Color, GameStatus, Piece};
use sintered::Result;

use crate::GameResult;
use crate::chess::{Board, Position};
use crate::formats::{Entry, Filter};

const OPENING_PLIES: usize = 8;
const MAX_PLIES: usize = 300;
/// A side that is this far ahead has won.
const DECISIVE: i32 = 1500;
const MATE: i32 = 30_000;
const VALUES: [i32; 6] = [100, 310, 330, 500, 950, 0];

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

impl SelfPlay {
    /// This many games, of about a hundred positions each.
    pub fn new(games: usize, seed: u64) -> Self {
        Self { games, seed }
    }

    /// Plays the games on every core, and shows `visit` their positions in order.
    ///
    /// # Errors
    /// The first that `visit` returns.
    pub fn for_each(&self, mut visit: impl FnMut(&Entry<'_>) -> Result<()>) -> Result<()> {
        const SHARE: usize = 64;
        let threads = sintered::num_threads();
        for first in (0..self.games).step_by(SHARE * threads) {
            let games: Vec<_> = thread::scope(|scope| {
                let starts = (first..self.games).step_by(SHARE).take(threads);
                let share = |start: usize| (start..self.games).take(SHARE).map(|number| self.play(number));
                let players: Vec<_> = starts.map(|start| scope.spawn(move || Vec::from_iter(share(start)))).collect();
                players.into_iter().flat_map(|player| player.join().expect("a game does not panic")).collect()
            });
            for Game { start: mut board, moves, mut outcome } in games {
                for (played, score) in moves {
                    let piece = played.promotion.map_or(0, |piece| piece as u8 - 1);
                    let played = board.move_between(played.from as u8, played.to as u8, piece);
                    visit(&Entry::played(&board, Some(played), score, outcome))?;
                    (board, outcome) = (board.after(played).map_err(sintered::Error::other)?, outcome.flipped());
                }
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

    fn play(&self, number: usize) -> Game {
        let mut random = crate::random::fast_generator(self.seed, number as u64);
        let mut board = opening(&mut random);
        let start = board.to_string().parse().expect("the move generator prints valid FENs");
        let (mut moves, mut seen) = (Vec::new(), Vec::new());
        let last_movers = loop {
            let repeated = seen.iter().filter(|&&hash| hash == board.hash()).count() >= 2;
            match board.status() {
                GameStatus::Won => break GameResult::Loss,
                GameStatus::Drawn => break GameResult::Draw,
                _ if repeated || moves.len() == MAX_PLIES || board.occupied().len() == 2 => break GameResult::Draw,
                GameStatus::Ongoing => {}
            }
            let mut legal = legal_moves(&board);
            crate::random::shuffle(&mut random, &mut legal);
            let (best, score) = search(&board, &legal);
            if score.abs() >= DECISIVE && !moves.is_empty() {
                break if score > 0 { GameResult::Win } else { GameResult::Loss };
            }
            // A random move that captures would hide from the filters that the position is not quiet.
            let wander = random.u8(..16) == 0 && !board.occupied().has(best.to);
            let played = if wander { legal[0] } else { best };
            moves.push((played, score as i16));
            seen.push(board.hash());
            board.play_unchecked(played);
        };
        let outcome = if moves.len().is_multiple_of(2) { last_movers } else { last_movers.flipped() };
        Game { start, moves, outcome }
    }
}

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
        let score = -quiesce(&after(board, played), -MATE, -alpha, 4);
        if score > alpha { (played, score) } else { (best, alpha) }
    })
}

/// The score once the captures have been played out, most valuable victim first.
fn quiesce(board: &cozy_chess::Board, alpha: i32, beta: i32, depth: u32) -> i32 {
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
        best = best.max(-quiesce(&after(board, capture), -beta, -alpha.max(best), depth - 1));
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
                sum += VALUES[piece as usize] + placement;
            }
        }
        sum
    };
    worth(board.side_to_move()) - worth(!board.side_to_move())
}
