"""One clear message for whatever a bundle's own code raises."""

from monai_conformal.errors import InputError

PICTURE_CURE = "If the bundle was written for PNG or JPEG, set model.loader in the policy to grey or rgb"


def innermost(error: BaseException) -> BaseException:
    """MONAI wraps errors in its own, layer on layer. Ours already tell the cause; of others the innermost does."""
    while not isinstance(error, InputError) and error.__cause__:
        error = error.__cause__
    return error


def as_input_error(error: BaseException, what: str, cure: str) -> InputError:
    error = innermost(error)
    return error if isinstance(error, InputError) else InputError(f"{what}: {str(error).rstrip('.')}. {cure}.")
