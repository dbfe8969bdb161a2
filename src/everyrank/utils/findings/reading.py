"""Reading files."""

from everyrank.utils.findings.base import Code

UNVERSIONED_OBJECTS = Code(
    "unversioned_objects",
    "note",
    "A store gives no checksum or time for some objects, so only a change of size is noticed.",
)
OTHER_FIELDS = Code(
    "other_fields",
    "error",
    "A file of records lacks the fields that the others have. If this is allowed, it is not read.",
    is_guess=True,
)
SEVERAL_SUBSETS = Code(
    "several_subsets",
    "error",
    "Several folders each hold a training split, as the subsets of a repository do.",
    is_guess=True,
)
MISSING_PARTS = Code(
    "missing_parts", "error", "A series of numbered files has a gap.", is_guess=True
)
NOT_SAMPLES = Code(
    "not_samples",
    "note",
    "Blank documents, or rows that sum up the others, were left out. The `rejected` table lists "
    "them.",
)
UNUSED_FIELDS = Code("unused_fields", "note", "Records have fields or columns that are not read.")
DOCUMENTS_BESIDE_RECORDS = Code(
    "documents_beside_records", "note", "Plain text files were read along with files of records."
)
BROKEN_CHARACTERS = Code(
    "broken_characters", "note", "Halves of characters in JSON were replaced by U+FFFD."
)
UNKNOWN_ROLES = Code(
    "unknown_roles",
    "warning",
    "Chats have messages of an unknown role, which get no loss.",
    is_guess=True,
)
ID_COLUMN = Code(
    "id_column",
    "error",
    "A feature is an id: distinct integers that count the rows and are not named as a year, or "
    "a column that is named as an id and whose values mostly differ.",
    is_guess=True,
)
REPEATED_ID = Code(
    "repeated_id",
    "warning",
    "A column that is named as an id, and whose values recur, is read as a quantity.",
    is_guess=True,
)
LABEL_COPY = Code(
    "label_copy",
    "error",
    "A feature is the label under another name: it has one value for each class, is one of its "
    "one-hot columns, is filled for just one of two classes, or is the same number in another "
    "unit or as a logarithm.",
    is_guess=True,
)
COLUMN_TYPE = Code(
    "column_type",
    "note",
    "Dates or strings were read as numbers, spellings of one number were joined, or features are "
    "stored as float64.",
)
LONG_CELLS = Code("long_cells", "note", "Quoted cells of a table span several lines.")
SIMILAR_VALUES = Code(
    "similar_values",
    "warning",
    "A column has values that may be one, such as `Male` and `male` or `007` and `7`, and they "
    "are kept apart.",
    is_guess=True,
)
ROUNDED_NUMBERS = Code(
    "rounded_numbers", "warning", "A column has numbers that even float64 rounds.", is_guess=True
)
UNSEEN_CATEGORIES = Code(
    "unseen_categories",
    "note",
    "Held-out rows have a category that training lacks. It is encoded as all zeros.",
)
PIXEL_RANGE = Code(
    "pixel_range",
    "warning",
    "Images lose much in 8 bits, or new ones do not fit the range that the run scaled by.",
    is_guess=True,
)
FIRST_FRAME = Code("first_frame", "note", "Only the first frame of animations was read.")
CLASS_FOLDERS = Code(
    "class_folders",
    "warning",
    "The folders that were taken for classes may not be the classes that were meant.",
    is_guess=True,
)
CLASS_FROM_FOLDER = Code(
    "class_from_folder",
    "note",
    "Images that the labels file does not list took their class from their folder.",
)
ONE_PIECE = Code(
    "one_piece",
    "warning",
    "By their names, all piano rolls are parts of one piece, so nothing can be held out.",
    is_guess=True,
)
OTHER_INFO = Code(
    "other_info",
    "warning",
    "Your Dataset has another `info` for new data than it had in training.",
    is_guess=True,
)
