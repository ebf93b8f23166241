//! Replaying moves, against an independent move generator.

use std::collections::HashSet;

use cozy_chess::{Board, Move, Piece};
use sintered_nnue::formats::{FileEntry, Format, Reader, Writer};
use sintered_nnue::{GameResult, chess};

use crate::support::lines;

fn legal(board: &Board) -> Vec<Move> {
    let mut moves = Vec::new();
    board.generate_moves(|some| {
        moves.extend(some);
        false
    });
    moves
}

/// A move's 16 bits in viriformat.
fn code(board: &Board, played: Move) -> u16 {
    let sideways = board.piece_on(played.from) == Some(Piece::Pawn) && played.from.file() != played.to.file();
    let high = match played.promotion {
        Some(piece) => 12 + piece as u16 - 1,
        None if board.color_on(played.to) == Some(board.side_to_move()) => 8,
        None if sideways && board.piece_on(played.to).is_none() => 4,
        None => 0,
    };
    played.from as u16 | (played.to as u16) << 6 | high << 12
}

fn ours(board: &Board) -> chess::Board {
    format!("{board:#}").parse().unwrap()
}

/// A game of viriformat.
fn game(start: &[u8], codes: &[u16]) -> Vec<u8> {
    let plies = codes.iter().enumerate().flat_map(|(ply, code)| [code.to_le_bytes(), (ply as i16 * -37).to_le_bytes()]);
    start.iter().copied().chain(plies.flatten()).chain([0; 4]).collect()
}

/// What a writer makes of some entries.
fn written(format: Format, fill: impl FnOnce(&mut Writer)) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = Writer::create(folder.path().join("file"), format).unwrap();
    fill(&mut writer);
    writer.finish().unwrap();
    std::fs::read(folder.path().join("file")).unwrap()
}

fn marlin(boards: &[Board]) -> Vec<u8> {
    written(Format::Marlin, |writer| {
        boards.iter().for_each(|board| writer.write(&FileEntry::new(&ours(board), 0, GameResult::Win)).unwrap())
    })
}

#[test]
fn random_games_of_chess_and_chess960_replay_as_the_move_generator_has_them() {
    let mut random = fastrand::Rng::with_seed(0);
    let start = |game: u32| {
        if game.is_multiple_of(2) { Board::startpos() } else { Board::double_chess960_startpos(7 * game, 900 - game) }
    };
    let starts: Vec<_> = (0..120).map(start).collect();
    let (mut bytes, mut expected, mut kinds) = (Vec::new(), Vec::new(), HashSet::new());
    for (record, mut board) in marlin(&starts).chunks(32).zip(starts) {
        let mut codes = Vec::new();
        while codes.len() < 150 && board.halfmove_clock() < 99 && !legal(&board).is_empty() {
            let (special, plain): (Vec<_>, Vec<_>) =
                legal(&board).into_iter().partition(|&m| code(&board, m) >> 14 != 0);
            let played = random.choice(if special.is_empty() { plain } else { special }).unwrap();
            codes.push(code(&board, played));
            expected.push((ours(&board), played.to_string(), !board.checkers().is_empty()));
            board.play(played);
        }
        kinds.extend(codes.iter().map(|code| code >> 12));
        bytes.extend(game(record, &codes));
    }
    assert_eq!(kinds.len(), 7, "plain moves, en passant, castling and four promotions");

    let copy = |bytes: &[u8], from, to| {
        let mut reader = Reader::from_bytes("games", bytes.to_vec(), from).unwrap();
        written(to, |writer| reader.for_each(|entry| writer.write(entry).unwrap()).unwrap())
    };
    let binpack = copy(&bytes, Format::Viri, Format::Binpack);
    assert!(copy(&binpack, Format::Binpack, Format::Viri) == bytes);
    let mut expected = expected.into_iter();
    let compare = |entry: &FileEntry<'_>| {
        let (board, played) = (entry.board().into_owned(), entry.played_move().unwrap().to_string());
        assert_eq!(board.to_string().parse::<chess::Board>().unwrap(), board);
        assert_eq!(Some((board, played, entry.board().in_check())), expected.next());
    };
    Reader::from_bytes("games", binpack, Format::Binpack).unwrap().for_each(compare).unwrap();
    assert_eq!(expected.next(), None);
}

#[test]
fn of_all_the_moves_that_a_file_can_hold_just_the_legal_ones_are_read() {
    let fens = [
        "r3k2r/p1ppqpb1/bn2pnp1/3PN3/1p2P3/2N2Q1p/PPPBBPPP/R3K2R w HAha - 0 1",
        "r3k2r/8/8/8/2pP4/8/1p6/R3KQ1R b HAha d3 0 1",
        "8/8/8/KPp4r/8/8/8/7k w - c6 0 2",
        "4k3/8/8/8/8/8/8/rRK3R1 w GB - 0 1",
        "4k3/4r3/8/8/8/8/8/R3K2R w HA - 0 1",
    ];
    let boards = fens.map(|fen| Board::from_fen(fen, true).unwrap());
    for (record, board) in marlin(&boards).chunks(32).zip(&boards) {
        let all = [0, 4, 8, 12, 15].into_iter().flat_map(|high| (1..4096).map(move |squares| high << 12 | squares));
        let read: HashSet<u16> = all.filter(|&code| lines(game(record, &[code]), Format::Viri).is_ok()).collect();
        let legal = legal(board).into_iter().map(|played| code(board, played));
        assert_eq!(read, legal.filter(|code| !matches!(code >> 12, 13 | 14)).collect(), "{board}");
    }
}
