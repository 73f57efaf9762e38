"""Work out how a folder of images is laid out."""

from collections import defaultdict
from pathlib import Path

from uqconvert.data.images import folder_contents, images_under, is_image_name, no_images
from uqconvert.data.names import plain, split_named
from uqconvert.errors import UQError
from uqconvert.messages import listing, warn


def split_folders(root: Path) -> dict[str, Path]:
    """The train, val and test folders in `root`. A lone `train` among class folders is a class."""
    folders = folder_contents(root)[0]
    splits = {split: folder for folder in folders if (split := split_named(folder.name))}
    if len(splits) == 1 < len(folders) and folder_contents(next(iter(splits.values())))[1]:
        return {}
    return splits


def choose_split(root: Path, split: str) -> Path:
    splits = split_folders(root)
    if splits and split not in splits:
        raise UQError(
            f"{root} has no {split} folder, only {listing(folder.name for folder in splits.values())}.",
            f"Name the folder to use, such as {next(iter(splits.values()))}.",
        )
    return splits.get(split, root)


def subfolder(folder: Path, name: str) -> Path | None:
    return next((each for each in folder_contents(folder)[0] if plain(each.name) == name), None)


def class_images(folder: Path) -> dict[str, list[Path]]:
    """The images of each class folder; empty if the images are unlabelled."""
    classes = {each.name: found for each in folder_contents(folder)[0] if (found := images_under(each))}
    classes = {name: found for name, found in classes.items() if is_image_name(found[0].name)} or classes
    names = sorted(map(plain, classes))
    if names == ["images", "masks"]:
        raise UQError(f"{folder} holds images and masks.", "For segmentation, give --task segmentation.")
    return {} if names == ["images"] else classes


def unlabelled_images(folder: Path) -> list[Path]:
    images = images_under(folder)
    if not images:
        raise no_images(folder)
    return images


def warn_of_loose_images(folder: Path, like: Path) -> None:
    if loose := [
        each for each in folder_contents(folder)[1] if is_image_name(each.name) == is_image_name(like.name)
    ]:
        names = listing(image.name for image in loose)
        warn(f"{len(loose)} images in {folder} are in no class folder, and were left out: {names}.")


def wider_class_sets(folder: Path, found: set[str]) -> list[set[str]]:
    """The classes, counting first those of the other splits, then empty folders too."""
    folder = folder.absolute()
    siblings = split_folders(folder.parent).values() if split_named(folder.name) else []
    # A split with no class in common, such as test/unknown, is not labelled.
    listed = [folder_contents(each)[0] for each in {folder, *siblings}]
    related = [each for folders in listed if found & {f.name for f in folders} for each in folders]
    filled = {each.name for each in related if each.name in found or images_under(each)}
    return [filled, {each.name for each in related}]


def images_and_masks(root: Path, split: str) -> tuple[list[Path], list[Path]]:
    """Images and their masks, with the splits above or below `images` and `masks`. Masks may be absent."""
    folder = choose_split(root, split)
    images, masks = subfolder(folder, "images"), subfolder(folder, "masks")
    if images is None and folder_contents(folder)[0] and not folder_contents(folder)[1]:
        raise UQError(
            f"{folder} has no images folder.", "Segmentation reads images/ and masks/ side by side."
        )
    images = choose_split(images, split) if images else folder
    paths = unlabelled_images(images)
    return paths, _pair_masks(paths, images, choose_split(masks, split)) if masks else []


def _pair_masks(paths: list[Path], images: Path, masks: Path) -> list[Path]:
    by_name = defaultdict(list)
    for mask in images_under(masks):
        by_name[_stem(mask, masks)].append(mask)
    options = [by_name[_stem(path, images)] or by_name[_stem(path, images) + " mask"] for path in paths]
    if unpaired := [path.name for path, found in zip(paths, options, strict=True) if len(found) != 1]:
        raise UQError(
            f"{len(unpaired)} images have no mask in {masks}, or several: {listing(unpaired)}.",
            "Give each image NAME.jpg one mask, NAME.png or NAME_mask.png.",
        )
    return [found[0] for found in options]


def _stem(path: Path, folder: Path) -> str:
    return plain(path.relative_to(folder).with_suffix("").as_posix())
