"""Tools for the command: clickpen ask --tools examples/shop_tools.py "Where is order 1042?" """

from clickpen import tool

ORDERS = {1042: "left the depot this morning", 1043: "is waiting for payment"}


@tool(idempotent=True)
def order_status(order: int) -> str:
    """Find out where an order is.

    Args:
        order: The order's number.
    """
    if order not in ORDERS:
        raise LookupError(f"there is no order {order}")
    return f"Order {order} {ORDERS[order]}."
